"""Requests that several tests send, and a look at the metrics."""

import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.tiny import conversation

COMPLETIONS = "/v1/chat/completions"
HELLO = conversation("Be brief.", "Hello")
ODD_NAMES = [
    "../x",
    "a/b",
    ".",
    "..",
    "<script>alert(1)</script>",
    "[red]",
    "研究员",
    "a b?#%2F&+\n",
]


def closed_object(**properties):
    rules = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rules}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def at_least(tokens):
    """Options under which a tiny model cannot stop sooner."""
    digits = {"type": "array", "items": {"enum": [0, 1]}, "minItems": tokens // 2}
    return {"response_format": json_format(closed_object(digits=digits))}


WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": closed_object(city={"enum": ["Oslo", "北京"]})},
}


def metrics(url, key="none"):
    """Maps a sample's name and label values to its value."""
    headers = {"Authorization": f"Bearer {key}"}
    response = httpx.get(f"{url}/metrics", headers=headers, trust_env=False, timeout=120)
    families = text_string_to_metric_families(response.raise_for_status().text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def events(response):
    """The JSON of a stream's events. Each must be named after its type, if it is named at all."""
    found = []
    for block in response.raise_for_status().text.split("\n\n")[:-1]:
        lines = dict(line.split(": ", 1) for line in block.splitlines())
        if lines.get("data", "[DONE]") != "[DONE]":
            found.append(event := json.loads(lines["data"]))
            assert lines.get("event") == event.get("type")
    return found


# The tool that the `thinker` fixture calls, with 21.
DOUBLE = {"name": "double", "parameters": closed_object(n={"type": "integer"})}

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAIAQAAAADsdIMmAAAAC0lEQVR42mNgQAUAABAAAaoZ+IIAAAAASUVORK5CYII="
