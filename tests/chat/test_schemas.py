"""Any schema is enforced as far as a grammar can, validated in full, and harmless to others."""

import json
import random
import threading

import jsonschema
import pytest

from kvmem_core.chat.constraint import constraint, lark
from kvmem_core.chat.schema.normal import Schema
from kvmem_core.chat.schema.validation import Validator
from kvmem_core.errors import InvalidRequestError
from tests.chat.families import schema_format, tool
from tests.chat.run import Run

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
AB = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}
KINDS = {"type": "object", "properties": {"kind": {"enum": ["x", "y"]}}, "required": ["kind"]}
DRAFTS = {
    "http://json-schema.org/draft-03/schema#": jsonschema.Draft3Validator,
    "http://json-schema.org/draft-04/schema#": jsonschema.Draft4Validator,
    "http://json-schema.org/draft-06/schema#": jsonschema.Draft6Validator,
    "http://json-schema.org/draft-07/schema#": jsonschema.Draft7Validator,
    "https://json-schema.org/draft/2019-09/schema": jsonschema.Draft201909Validator,
    "https://json-schema.org/draft/2020-12/schema": jsonschema.Draft202012Validator,
}


def violation(value, schema):
    return Validator().violation(value, Schema.parse(schema, "it"))


def structured(schema):
    return Run("smollm2", response_format=schema_format(schema))


def ref(at):
    return {"$ref": f"#/$defs/d{at}"}


def chain(length, link):
    links = {f"d{at}": link(ref(at + 1)) for at in range(length)}
    return {"type": "object", "properties": {"x": ref(0)}, "$defs": links | {f"d{length}": WHOLE}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        (AB | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        (AB | {"dependentSchemas": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}),
        (AB | {"not": {"required": ["a", "b"]}}, {"a": 1}, {"a": 1, "b": 1}),
        ({"not": {"type": "string"}}, 1, "a"),
        ({"enum": [1, 2, "a"], "type": "integer", "not": {"const": 2}}, 1, 2),
        ({"oneOf": [TEXT, AB]}, {"a": 1}, {"a": "b"}),
        (
            KINDS
            | {"if": {"properties": {"kind": {"const": "x"}}}}
            | {"then": {"properties": {"n": WHOLE}, "required": ["n"]}},
            {"kind": "y"},
            {"kind": "x"},
        ),
        (
            AB | {"anyOf": [{"properties": {key: WHOLE}, "required": [key]} for key in "cd"]},
            {"c": 1, "d": 2},
            {"a": 1},
        ),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, {"a": 1}),
        ({"type": "object", "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 2}),
        ({"type": "object", "patternProperties": {"^n": WHOLE}}, {"n1": 1}, {"n1": "a"}),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
        ({"items": [WHOLE, TEXT], "additionalItems": False}, [1, "a"], [1, "a", 2]),
        ({"type": "array", "items": WHOLE, "minItems": 2, "maxItems": 3}, [1, 2, 3], [1]),
        ({"type": "array", "prefixItems": [TEXT], "maxItems": 2}, ["a", 1], ["a", 1, 1]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$defs": {"n": WHOLE | {"$anchor": "n"}}, "items": {"$ref": "#n"}}, [1], ["a"]),
        ({"$defs": {"n": WHOLE}, "items": {"$id": "item", "$ref": "#/$defs/n"}}, [1], ["a"]),
        ({"$id": "urn:a", "$defs": {"n": WHOLE}, "items": {"$ref": "urn:a#/$defs/n"}}, [1], ["a"]),
    ],
)
def test_what_a_grammar_can_enforce_cannot_be_written(schema, good, bad):
    run = structured(schema)
    assert (run.write(json.dumps(good)), run.end().schema_error()) == ("", "")
    run = structured(schema)
    assert run.write(json.dumps(bad)) or not run.may_end()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1}, {"a": 1.0}]),
        ({"oneOf": [{"minimum": 2}, {"multipleOf": 2}]}, 3, 4),
        (TEXT | {"pattern": "^(?!admin)"}, "user", "admin"),
        (TEXT | {"pattern": r"^(?<c>.)\k<c>$"}, "aa", "ab"),
        (TEXT | {"not": {"pattern": "x"}}, "a", "x"),
        ({"type": "array", "contains": TEXT}, [1, "a"], [1]),
    ],
)
def test_what_it_cannot_enforce_is_reported_at_the_end(schema, good, bad):
    for value in (good, bad):
        run = structured(schema)
        assert run.write(json.dumps(value)) == ""
        assert bool(run.end().schema_error()) == (value is bad)


@pytest.mark.parametrize("uri", DRAFTS)
def test_validation_agrees_with_the_validator_of_the_schemas_own_draft(uri):
    draft = DRAFTS[uri]
    flagged = draft in (jsonschema.Draft3Validator, jsonschema.Draft4Validator)
    schemas = [
        {"dependencies": {"a": ["b"], "b": {"properties": {"a": TEXT}}}},
        {"dependentRequired": {"a": ["b"]}},
        {"minimum": 1, "exclusiveMinimum": True if flagged else 2},
        {"const": 1},
        WHOLE,
        {"prefixItems": [TEXT]},
        {"if": WHOLE, "then": {"minimum": 2}},
        {"contains": WHOLE, "minContains": 2},
        {"properties": {"a": {}}, "unevaluatedProperties": False},
        {"patternProperties": {"^a": TEXT, "a|c": {}}, "additionalProperties": False},
        {"definitions": {"n": WHOLE}, "items": {"$ref": "#/definitions/n", "minimum": 2}},
        {"properties": {"a": {"$ref": "#"}}, "type": "object"},
        {"divisibleBy": 2, "extends": {"minimum": 2}, "disallow": "string"},
    ]
    if draft is not jsonschema.Draft202012Validator:
        schemas.append({"items": [WHOLE], "additionalItems": False})
    if draft is jsonschema.Draft3Validator:
        schemas.append({"properties": {"b": {"required": True}}})
    values = [1, 1.0, 2, 3, "a", [1], [1, 2], ["a"], {"a": 1}, {"a": "x", "b": 1}, {"a": {}}]
    for schema in ({"$schema": uri} | schema for schema in schemas):
        for value in values:
            assert (violation(value, schema) is None) == draft(schema).is_valid(value), schema


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d+$", "12", "12\n"),
        (r"^[\d]\w$", "1a", "١a"),
        (r"^[\w-]+$", "a-1_", "é"),
        (r"^\p{L}\u{1F600}$", "é😀", "1😀"),
        (r"^[^]\cJ$", "\n\n", "\na"),
        (r"^[$]\$", "$$", "a"),
    ],
)
def test_patterns_mean_what_they_do_in_ecmascript(pattern, good, bad):
    schema = {"pattern": pattern}
    assert (violation(good, schema), bool(violation(bad, schema))) == (None, True)


@pytest.mark.parametrize(
    "pattern", ["(", "[z-a]", "(" * 5000 + ")" * 5000, "^((a{1000}){1000}){1000}$", r"\u{110000}"]
)
def test_a_pattern_that_cannot_be_compiled_is_ignored(pattern):
    run = Run("qwen3", tools=[tool("t", a=TEXT | {"pattern": pattern})])
    assert run.write('<tool_call>\n{"name": "t", "arguments": {"a": "b"}}\n</tool_call>') == ""
    assert run.end().tool_calls[0].arguments == {"a": "b"}


def test_a_decimal_multiple_is_judged_in_decimal():
    assert violation(19.99, {"multipleOf": 0.01}) is None
    assert "not a multiple" in violation(19.995, {"multipleOf": 0.01})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "leads back to itself"),
        ({"anyOf": [WHOLE, {"not": {"$ref": "#"}}]}, "leads back to itself"),
        (chain(3000, lambda following: following), "chain of more than 64"),
        (chain(40, lambda following: {"allOf": [following, following]}), "expand to more than"),
        ({"prefixItems": [{}] * 20_001}, "more than 20000 subschemas"),
    ],
)
def test_a_schema_that_never_ends_is_refused_with_the_cause(schema, cause):
    for options in ({"response_format": schema_format(schema)}, {"tools": [tool("t")]}):
        if "tools" in options:
            options["tools"][0]["function"]["parameters"] = schema
        with pytest.raises(InvalidRequestError, match=f"cannot be compiled: .*{cause}"):
            Run("smollm2", **options)


def test_a_long_chain_of_objects_works_even_from_a_small_stack():
    schema = chain(600, lambda following: {"type": "object", "properties": {"x": following}})
    schema["properties"] = {f"k{at}": ref(at) for at in range(600, -1, -20)}
    runs, usual = [], threading.stack_size(512 << 10)
    thread = threading.Thread(target=lambda: runs.append(structured(schema)))
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert runs[0].write('{"k600": 1, "k0": {"x": 1') == "1"


BACKTRACKING = "^(a|a)+$"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKING}, "a" * 60 + "!"),
        ({"propertyNames": {"pattern": BACKTRACKING}}, {"a" * 60 + "!": 1}),
        (
            {"unevaluatedProperties": False, "patternProperties": {BACKTRACKING: {}}},
            {"a" * 60 + "!": 1},
        ),
        (
            {"type": "array", "anyOf": [{"items": {"$ref": "#"}}] * 2},
            json.loads("[" * 60 + "1" + "]" * 60),
        ),
    ],
    ids=range(4),
)
def test_validation_that_would_never_end_gives_up(schema, value):
    assert "too long" in violation(value, schema)


def test_a_schema_too_large_to_enforce_is_still_validated(monkeypatch, caplog):
    monkeypatch.setattr(lark, "_MAX_RULES", 60)
    schema = {"type": "object", "properties": {f"k{at}": {"const": at} for at in range(60)}}
    run = structured(schema)
    assert (run.write("1"), run.write('{"k1": 2}')) == ("1", "")
    assert "1 was expected" in run.end().schema_error()
    assert "too large to enforce" in caplog.text


def test_a_grammar_that_is_too_slow_lets_go_and_the_reply_is_still_validated(monkeypatch):
    monkeypatch.setattr(constraint, "_SECONDS", 0)
    run = structured(WHOLE)
    assert run.write("no") == ""
    assert run.end().schema_error() == "the reply is not whole JSON"


def random_schema(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(
            [WHOLE, TEXT, {"enum": [1, "a", None]}, {"type": "boolean"}, {}, {"minimum": 2}]
        )
    parts = [random_schema(rng, depth - 1) for _ in range(3)]
    names = rng.sample("abc", 2)
    return rng.choice(
        [
            {rng.choice(["anyOf", "oneOf", "allOf"]): parts[:2]},
            {"not": parts[0]},
            dict(zip(("if", "then", "else"), parts, strict=True)),
            {"items": parts[0], "prefixItems": parts[1:2], "maxItems": rng.randint(0, 2)},
            {"properties": dict(zip(names, parts, strict=False)), "additionalProperties": parts[2]},
            {"required": names[:1], "dependentRequired": {names[0]: names[1:]}},
        ]
    )


def test_the_grammar_never_bars_a_valid_value():
    """`additionalProperties` keeps the outer object open to keys that are not listed."""
    rng, valid = random.Random(0), 0
    values = [1, 2, 2.5, "a", None, True, [], [1], ["a", 2], {}, {"a": 1}, {"a": "a", "b": 2}]
    for _ in range(30):
        schema = {"allOf": [random_schema(rng)], "additionalProperties": True}
        for value in filter(jsonschema.Draft202012Validator(schema).is_valid, values):
            call = json.dumps({"name": "t", "arguments": {"v": value}})
            run = Run("qwen3", tools=[tool("t", v=schema)])
            assert run.write(f"<tool_call>\n{call}\n</tool_call>") == "", schema
            assert run.end().tool_calls[0].arguments == {"v": value}
            valid += 1
    assert valid > 100
