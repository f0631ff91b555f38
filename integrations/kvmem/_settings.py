"""The options that every adapter takes. All three frameworks are built on pydantic."""

import datetime
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, SecretStr, field_validator, model_validator

from kvmem._adapter import with_engine_id


class Settings(BaseModel):
    """None leaves an option to the engine's own default. docs/api.md describes each."""

    model_config = ConfigDict(extra="forbid")

    model: str  # an `Engine` or a `Client` is accepted too, here or as `engine`
    engine_id: str | None = None  # stands for that object
    agent: str | None = None  # one fixed cache id, in place of the framework's identity
    namespace: str | None = None

    base_url: str | None = None  # use `kvmem serve` there, and load nothing here
    api_key: SecretStr | None = None

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    timeout: float | None = None
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    template_args: dict[str, Any] | None = None
    template_date: str | datetime.date | None = None

    cache_dir: str | Path | None = None
    kv_bits: int | None = None
    memory_budget: int | str | None = None
    disk_budget: int | str | None = None
    share_prefixes: bool | None = None
    remote_cache: str | None = None
    adapter_path: str | Path | None = None
    trust_remote_code: bool | None = None
    kernels: str | None = None
    prefill_chunk: int | None = None
    max_batch: int | None = None
    prefetch: bool | None = None
    progress: bool | None = None
    context_length: int | None = None
    revision: str | None = None
    wire_weights: bool | None = None
    speculate: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_engine(cls, values: Any) -> Any:
        return with_engine_id(values) if isinstance(values, dict) else values

    @field_validator("model", "cache_dir", "adapter_path", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("api_key")
    @classmethod
    def _forget_mask(cls, key: SecretStr | None) -> SecretStr | None:
        """A saved component or checkpoint holds asterisks in place of the key."""
        return None if key and key.get_secret_value() == str(key) else key
