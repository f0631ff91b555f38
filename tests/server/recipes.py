"""Running the recipes of docs/server.md against `kvmem serve`, with a restart before the last turn.

As a script, this runs one recipe in a client's own environment, which has nothing of kvmem's.
"""

import ast
import asyncio
import contextlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

PAGE = (Path(__file__).parent.parent.parent / "docs" / "server.md").read_text()
SECTION = PAGE.partition("## Recipes")[2].partition("### Checking them")[0]
_SHARED, *_PARTS = re.split(r"(?m)^### (.*)\n", SECTION)
_CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)
RECIPES = {
    name: _CODE.search(part)[1] for name, part in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}

KEY = "recipe-key"
PAUSE = "-- restart --"
# The libraries' tracing, telemetry and downloads.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "no_proxy": "127.0.0.1",
}


def environment(url):
    """The variables that the page exports, for this server and its key."""
    exports = re.findall(r"(\w+)=(\S+)", "".join(re.findall(r"(?m)^export .*\n", _SHARED)))
    variables = {k: v.replace("http://127.0.0.1:8000", url) for k, v in exports}
    return os.environ | QUIET | {k: v.replace("unused", KEY) for k, v in variables.items()}


def greedy_copy(model, folder):
    """The recipes set no temperature, and a sampled reply may leave the tool's result out."""
    from kvmem_core.model.files import locate

    folder.mkdir()
    for path in locate(str(model)).iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return str(folder)


def check(python, names, model, folder):
    """Run the recipes. Returns, by name, the history's length and the next turn's usage."""
    from tests.server.running import in_process

    def stop(server):
        server.terminate()
        assert server.wait() == 0

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        model = greedy_copy(model, Path(scratch, "model"))
        server = stack.enter_context(in_process(model, folder, KVMEM_API_KEY=KEY))
        variables = environment(server.url)
        programs, histories = {}, {}
        for name in names:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            program = subprocess.Popen([python, "-I", __file__, name], env=variables, **pipes)
            programs[name] = stack.enter_context(program)
            stack.callback(program.kill)
            said = ""
            while (line := program.stdout.readline()) != PAUSE + "\n":
                assert line, f"{name} failed"
                said += line
            assert "17" in said, f"{name} did not report the tool's result: {said}"
            usage = _turns(server.url)[-1]["usage"]
            histories[name] = usage["prompt_tokens"] + usage["completion_tokens"]
        stop(server)

        port = server.url.rpartition(":")[2]
        server = stack.enter_context(in_process(model, folder, "--port", port, KVMEM_API_KEY=KEY))
        results = {}
        for name, program in programs.items():
            earlier = len(_turns(server.url))
            program.communicate("\n")
            assert program.returncode == 0, f"{name} failed after the restart"
            turn = _turns(server.url)[earlier]
            assert turn["cache"]["source"] == "disk", (name, turn)
            assert 0.9 < turn["usage"]["cached_tokens"] / histories[name] <= 1, (name, turn)
            results[name] = histories[name], turn["usage"]
        stop(server)
    return results


def _turns(url):
    """Oldest first."""
    request = urllib.request.Request(f"{url}/v1/dashboard", headers={"x-api-key": KEY})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["turns"][::-1]


def _run(name):
    outside = []

    def loopback_only(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
            outside.append(arguments[0])
            raise OSError(f"{name} looked up {arguments[0]}")

    sys.addaudithook(loopback_only)
    pause = f"print({PAUSE!r}, flush=True); input()"
    source = _CODE.search(_SHARED)[1] + RECIPES[name].replace("# The next turn:", pause)
    code = compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if inspect.iscoroutine(result := eval(code, {"__name__": "__main__"})):
        asyncio.run(result)
    assert not outside, outside


if __name__ == "__main__":
    _run(sys.argv[1])
