import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "agent_framework_clerk.py"
TURN = re.compile(r"\[agent-framework/clerk reused (\d+) of (\d+) tokens, source: (\w+)\]")


@pytest.mark.slow
def test_granite_finishes_a_tool_task_and_a_new_process_resumes_it(granite, tmp_path):
    def ask(question):
        variables = os.environ | {"KVMEM_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, EXAMPLE, question, granite]
        output = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
        print(output)
        return output, TURN.findall(output)

    _, (_, (_, history, _)) = ask("Where is order A17?")
    second, ((reused, _, source), _) = ask("Where is order B42?")
    assert "A17 left on Monday." in (tmp_path / "session.json").read_text() and "Friday" in second
    assert source == "disk" and int(reused) > int(history)
