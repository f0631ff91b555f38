"""A task whose second call needs the first one's result, for each framework to run twice."""

import json
import subprocess
import sys

from tests.helpers import ROOT

SYSTEM = "You are a helpful assistant. Be brief."
TASK = "Get order B-77. Then call track_parcel with its tracking code, and tell me the town."
FOLLOW_UP = "In which town was that, again?"

# Left to itself, so small a model makes both calls at once, and guesses the tracking code.
OPTIONS = {"max_tokens": 100, "temperature": 0, "parallel_tool_calls": False}

calls = []


def get_order(order_id: str) -> str:
    """Get an order's details."""
    calls.append(["get_order", order_id])
    return '{"status": "sent", "tracking_code": "QP-310"}'


def track_parcel(tracking_code: str) -> str:
    """Find where a parcel is."""
    calls.append(["track_parcel", tracking_code])
    return "The parcel is in Tromsø."


def report(answer, turns):
    """End a program. `turns` has the prompt tokens and the reused tokens of each model call."""
    print(json.dumps({"answer": answer, "calls": calls, "turns": turns}))


def run_twice(module, model, folder):
    """Check that the first process does the task, and return both processes' reports."""
    command = [sys.executable, "-m", module, model, folder]
    outputs = [subprocess.check_output(command, text=True, cwd=ROOT) for _ in range(2)]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    print(first, second, sep="\n")
    assert first["calls"][:2] == [["get_order", "B-77"], ["track_parcel", "QP-310"]]
    assert "Tromsø" in first["answer"] and "Tromsø" in second["answer"]
    return first, second
