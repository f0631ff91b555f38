"""Seeded generations over varied schemas: how many finish, and how many of those validate.

python benchmarks/schemas.py [--model M] [--count 200] [--max-tokens 256]
"""

import argparse
import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

from kvmem import Engine, Reply

Schema = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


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


def outcome(reply: Reply, schema: Schema) -> str:
    if reply.schema_error:
        return "invalid"
    if reply.finish_reason == "length":
        return "cut off"
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        return "valid" if validator.is_valid(json.loads(reply.text)) else "invalid"
    except ValueError:
        return "invalid"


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

        def generate(seed: int) -> tuple[str, str]:
            name = list(CASES)[seed % len(CASES)]
            question, schema = CASES[name]
            reply = engine.chat(
                [{"role": "user", "content": question}],
                response_format={"type": "json_schema", "json_schema": {"schema": schema}},
                agent=name,
                seed=seed,
                temperature=args.temperature,
                max_tokens=args.max_tokens,
            )
            verdict = outcome(reply, schema)
            if args.show and verdict != "valid":
                print(f"{name}, seed {seed}, {verdict}: {reply.text!r}", flush=True)
            return name, verdict

        with ThreadPoolExecutor(args.threads) as pool:
            results = list(pool.map(generate, range(args.first_seed, args.first_seed + args.count)))

    for (name, verdict), count in sorted(Counter(results).items()):
        if verdict != "valid":
            print(f"{name}: {count} {verdict}")
    totals = Counter(verdict for _, verdict in results)
    finished = totals["valid"] + totals["invalid"]
    print(f"{finished} of {args.count} finished; {totals['valid']} of those validate")
    raise SystemExit(totals["invalid"] > 0 or finished < 0.9 * args.count)


if __name__ == "__main__":
    main()
