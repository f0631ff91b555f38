"""Seeded generations over varied schemas: do they validate, and can they always end?

    python -m benchmarks.schemas [--model M] [--count 200] [--max-tokens 256]

A small model often repeats itself where a schema lets a list, a string or a chain go on for ever.
kvmem never ends such a reply for it, so the share that finishes is a figure of the model's. The
exit status is 1 unless every single reply meets these, which are kvmem's to keep:

- A reply that finishes validates.
- A reply that is cut off spent all its tokens on the start of a JSON value, and none on padding.
- The same request then finishes and validates once its schema has bounds.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
import pydantic_core

from kvmem import Engine, Reply

Schema = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
STRING = re.compile(r'"(?:\\.|[^"\\])*"?')
BOUNDS: dict[str, Schema] = {
    "string": {"maxLength": 40},
    "integer": {"minimum": -1000, "maximum": 1000},
    "number": {"minimum": -1000, "maximum": 1000, "multipleOf": 0.01},
    "array": {"maxItems": 3},
}
BOUNDED_TOKENS = 1024


def record(*optional: str, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def many(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def maybe(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


PERSON = record(name=TEXT, age=WHOLE)
NODE = {"$ref": "#/$defs/node"}

# Most strings and arrays have no bound, as in schemas that come from pydantic.
CASES: dict[str, tuple[str, Schema]] = {
    "flat": ("Invent a person.", PERSON),
    "prose": ("Tell a joke about cats.", record(setup=TEXT, punchline=TEXT)),
    "enum": (
        "Classify this review: 'The soup was cold and late.'",
        record(sentiment={"enum": ["positive", "neutral", "negative"]}, confidence=NUMBER),
    ),
    "ranges": (
        "Rate the film Casablanca.",
        record(
            stars=WHOLE | {"minimum": 1, "maximum": 5},
            share=NUMBER | {"exclusiveMinimum": 0, "maximum": 1},
        ),
    ),
    "flags": ("Is Paris in France? Is it a village?", record(in_france=FLAG, village=FLAG)),
    "strings": ("List some fruits.", record(fruits=many(TEXT))),
    "numbers": ("List the first few primes.", record(primes=many(WHOLE))),
    "records": ("Invent two friends.", many(PERSON, minItems=2, maxItems=3)),
    "nested": (
        "Invent a customer.",
        record(name=TEXT, address=record(street=TEXT, city=TEXT, postcode=TEXT)),
    ),
    "optional": (
        "Describe the book Emma.",
        record("year", "genre", title=TEXT, author=TEXT, year=WHOLE, genre=TEXT),
    ),
    "nullable": ("Extract the contact: Ann, no phone.", record(name=TEXT, phone=maybe(TEXT))),
    "formats": (
        "Schedule a meeting with Bo on 4 March 2027.",
        record(day=TEXT | {"format": "date"}, email=TEXT | {"format": "email"}),
    ),
    "pattern": (
        "Invent a flight.",
        record(code=TEXT | {"pattern": "^[A-Z]{2}[0-9]{3,4}$"}, gate=TEXT | {"maxLength": 4}),
    ),
    "references": (
        "Invent a team with a lead and members.",
        record(lead=NODE, members=many(NODE)) | {"$defs": {"node": PERSON}},
    ),
    "recursive": (
        "Give a short chain of command.",
        NODE | {"$defs": {"node": record(title=TEXT, boss=maybe(NODE))}},
    ),
    "union": (
        "Choose the next action: search the web or finish.",
        {
            "anyOf": [
                record(action={"const": "search"}, query=TEXT),
                record(action={"const": "finish"}, answer=TEXT),
            ]
        },
    ),
    "tuple": (
        "Give the latitude and longitude of Oslo.",
        record(point={"type": "array", "prefixItems": [NUMBER, NUMBER], "items": False}),
    ),
    "map": (
        "Give the prices of tea and coffee.",
        {"type": "object", "additionalProperties": NUMBER},
    ),
    "plan": (
        "Plan how to make tea.",
        record(goal=TEXT, steps=many(record(number=WHOLE, action=TEXT))),
    ),
    "any object": ("Describe a dog.", {"type": "object"}),
}


def bounded(schema: Schema, root: Schema, depth: int = 0) -> Schema:
    """Return a narrower schema, which only short values fit."""
    if "$ref" in schema:
        return bounded(root["$defs"]["node"], root, depth + 1)
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if depth < 3 or "$ref" not in option]
        return {"anyOf": [bounded(option, root, depth) for option in options]}
    narrow = BOUNDS.get(schema.get("type", ""), {}) | schema
    narrow.pop("$defs", None)
    if "properties" in schema:
        listed = schema["properties"].items()
        narrow["properties"] = {name: bounded(value, root, depth) for name, value in listed}
    elif schema.get("type") == "object":
        value = bounded(schema.get("additionalProperties", TEXT), root, depth)
        narrow = record(first=value, second=value)
    if schema.get("items"):
        narrow["items"] = bounded(schema["items"], root, depth)
    if "prefixItems" in schema:
        narrow["prefixItems"] = [bounded(item, root, depth) for item in schema["prefixItems"]]
    return narrow


def outcome(reply: Reply, schema: Schema, max_tokens: int) -> str:
    if reply.finish_reason == "length" and reply.usage.completion_tokens == max_tokens:
        return "cut off" if starts_a_value(reply.text) else "invalid"
    if reply.finish_reason != "stop":
        return "invalid"
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return "valid" if validator.is_valid(json.loads(reply.text)) else "invalid"
    except ValueError:
        return "invalid"


def starts_a_value(text: str) -> bool:
    try:
        pydantic_core.from_json(text, allow_partial=True)
    except ValueError:
        return False
    return not re.search(r"\s\s", STRING.sub("", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--threads", type=int, default=20)
    parser.add_argument("--show", action="store_true", help="print each reply that is not valid")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Engine(args.model, cache_dir=folder) as engine:

        def ask(name: str, schema: Schema, seed: int, max_tokens: int) -> str:
            reply = engine.chat(
                [{"role": "user", "content": CASES[name][0]}],
                response_format={"type": "json_schema", "json_schema": {"schema": schema}},
                agent=name,
                seed=seed,
                temperature=args.temperature,
                max_tokens=max_tokens,
            )
            verdict = outcome(reply, schema, max_tokens)
            if args.show and verdict != "valid":
                print(f"{name}, seed {seed}, {verdict}: {reply.text!r}", flush=True)
            return verdict

        def generate(seed: int) -> tuple[str, str]:
            name = list(CASES)[seed % len(CASES)]
            _, schema = CASES[name]
            verdict = ask(name, schema, seed, args.max_tokens)
            if verdict == "cut off":
                again = ask(name, bounded(schema, schema), seed, BOUNDED_TOKENS)
                verdict = "valid with bounds" if again == "valid" else f"{again} with bounds"
            return name, verdict

        with ThreadPoolExecutor(args.threads) as pool:
            results = list(pool.map(generate, range(args.first_seed, args.first_seed + args.count)))

    for (name, verdict), count in sorted(Counter(results).items()):
        if verdict != "valid":
            print(f"{name}: {count} {verdict}")
    totals = Counter(verdict for _, verdict in results)
    failed = args.count - totals["valid"] - totals["valid with bounds"]
    print(
        f"Of {args.count} replies, {totals['valid']} are valid, {totals['valid with bounds']} are "
        f"cut off and then valid with bounds, and {failed} fail"
    )
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
