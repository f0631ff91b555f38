"""Reading the JSON of a request, and writing the engine's shapes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kvmem_core.server.http.failures import unsupported
from kvmem_core.validation import Model, must_be, validate

Json = dict[str, Any]

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopLogprobs = Annotated[int, Field(ge=0, le=20), must_be("a whole number between 0 and 20")]


class Fields(Model):
    """A JSON object in a request. Null means absent, and unknown fields are left out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return without_nulls(data) if isinstance(data, dict) else data


class Attachment(Fields):
    """A picture, a file or a sound. The engine gets it as it came, and decides what to show."""

    model_config = ConfigDict(extra="allow")

    type: str


def without_nulls(data: Mapping[str, Any]) -> Json:
    return {name: value for name, value in data.items() if value is not None}


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _as_blocks(content: Any) -> Any:
    return [text_block(content)] if isinstance(content, str) else content


# A message's content. A string is read as one text block.
Blocks = Annotated[list[Json], BeforeValidator(_as_blocks)]


Kinds = dict[str, type[Fields]]  # the class for each `type` of object


def by_type(value: Json, kinds: Kinds, where: str) -> Any:
    """Validate an object as the class for its `type`. Any other type is refused by name."""
    kind = value.get("type")
    if not isinstance(kind, str) or kind not in kinds:
        raise unsupported(where, f"is of type {kind!r}; supported: {', '.join(kinds)}")
    return validate(kinds[kind], value, where)


def schema_format(schema: Any) -> Json:
    """Write the `response_format` for a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}
