"""The recipes whose clients share this environment. tests/long/clients.py runs them all."""

import sys

import pytest

from tests.server import recipes

NAMES = ["Anthropic SDK", "OpenAI SDK"]


@pytest.mark.slow
def test_a_tool_task_resumes_after_a_restart(granite, tmp_path):
    assert list(recipes.check(sys.executable, NAMES, granite, tmp_path)) == NAMES
