"""Run the real coding agents through `kvmem launch`, and check that they resume after a restart.

python3 run agents [--granite] [--folder FOLDER] [CLIENT ...]

It needs Linux and npm. The clients are installed into FOLDER. They then run in a network namespace
with loopback alone, with an empty environment and a new home folder.
"""

import argparse
import base64
import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import platformdirs

ROOT = Path(__file__).resolve().parent.parent.parent
sys.path.insert(0, str(ROOT))

from kvmem_core.cli.launch.clients import CLIENTS  # noqa: E402
from kvmem_core.model.files import locate  # noqa: E402
from tests import scripted  # noqa: E402
from tests.conftest import GRANITE, SMOL  # noqa: E402
from tests.server.samples import PNG  # noqa: E402

KVMEM = [sys.executable, "-m", "kvmem"]
WORD = "marmalade"
READ = "Read the file notes.txt with a tool, and tell me the secret word in it."
OPEN = "Open the picture logo.png."
THANK = "Thank you. Say goodbye."
BLIND = "I cannot see pictures."
SIOCSIFFLAGS = 0x8914


@dataclass
class Usage:
    """A client's arguments for one question, and its tools, each with its one argument."""

    ask: list[str]
    go_on: list[str]
    read: tuple[str, str]
    view: tuple[str, str] | None = None


USAGE = {
    "codex": Usage(
        ["exec"], ["exec", "resume", "--last"], ("exec_command", "cmd"), ("view_image", "path")
    ),
    "claude": Usage(["-p"], ["-p", "--continue"], ("Read", "file_path"), ("Read", "file_path")),
    "opencode": Usage(["run"], ["run", "--continue"], ("read", "filePath")),
    "qwen": Usage([], ["--continue"], ("read_file", "file_path")),
    "pi": Usage(["-p"], ["-p", "--continue"], ("read", "path")),
}


def scripted_model(folder, usage, project):
    """Only a tool's result holds the word or the note, so an answer proves that the call ran."""
    tool, argument = usage.read
    notes = "cat notes.txt" if argument == "cmd" else str(project / "notes.txt")
    replies = {
        f"is {WORD}": f"It is {WORD}.",
        "A picture was left out": BLIND,
        THANK: "Goodbye for now.",
        READ: scripted.call(tool, **{argument: notes}),
    }
    if usage.view:
        tool, argument = usage.view
        replies[OPEN] = scripted.call(tool, **{argument: str(project / "logo.png")})
    return scripted.build(folder, replies)


class Sandbox:
    """A new home folder with a small project in it."""

    def __init__(self, home, programs):
        self.project = home / "project"
        self.project.mkdir()
        (self.project / "notes.txt").write_text(f"The secret word is {WORD}.\n")
        (self.project / "logo.png").write_bytes(base64.b64decode(PNG))
        node = Path(shutil.which("node")).parent
        environment = {"HOME": str(home), "PATH": f"{programs}:{node}:/usr/bin:/bin"}
        environment["PYTHONPATH"] = f"{ROOT}:{ROOT / 'integrations'}"
        self.place = {"cwd": self.project, "env": environment, "stdin": subprocess.DEVNULL}
        subprocess.run(["git", "init", "--quiet"], check=True, **self.place)

    def launch(self, *arguments):
        command = [*KVMEM, "launch", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **self.place)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    @contextlib.contextmanager
    def serving(self, model):
        """Yields a function that gives the turns so far, oldest first."""
        command = [*KVMEM, "serve", "--model", model]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **self.place) as server:
            try:
                link = next(line for line in server.stdout if line.startswith("Dashboard"))
                url, _, token = link.split()[-1].partition("?token=")
                key = {"x-api-key": token}
                yield lambda: httpx.get(f"{url}v1/dashboard", headers=key).json()["turns"][::-1]
            finally:
                server.terminate()


def check(client, folder, granite):
    """The first run starts a server of its own. The later ones find a new `kvmem serve`."""
    usage = USAGE[client]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        home = Path(name)
        sandbox = Sandbox(home, folder / "node_modules" / ".bin")
        model = granite or scripted_model(home / "model", usage, sandbox.project)
        answer = sandbox.launch(client, "--model", model, "--", *usage.ask, READ)
        assert WORD in answer, f"{client} answered: {answer}"
        with sandbox.serving(model) as turns:
            sandbox.launch(client, "--", *usage.go_on, THANK)
            resumed = turns()[0]["usage"]
            if usage.view and not granite:
                answer = sandbox.launch(client, "--", *usage.go_on, OPEN)
                assert BLIND in answer, f"{client} answered: {answer}"
                answer = sandbox.launch(client, "--", *usage.go_on, THANK)
                assert "Goodbye" in answer, f"{client} answered: {answer}"
    share = resumed["cached_tokens"] / resumed["prompt_tokens"]
    print(f"| {client} | {resumed['prompt_tokens']:,} | {share:.1%} |", flush=True)
    assert share > 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = platformdirs.user_cache_path("kvmem-coding-agents")
    parser.add_argument("--folder", type=Path, default=default)
    parser.add_argument("--granite", action="store_true", help="in place of a scripted model")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", default=list(USAGE))
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    model = str(locate(GRANITE if arguments.granite else SMOL))
    if not arguments.isolated:
        packages = [CLIENTS[client].package for client in arguments.clients]
        install = ["npm", "install", "--silent", "--no-audit", "--prefix", folder, *packages]
        subprocess.run(install, check=True)
        again = [sys.executable, *sys.argv, "--isolated"]
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))  # brings it up
    print("| Client | Prompt after the restart | Reused |\n|---|---|---|")
    for client in arguments.clients:
        check(client, folder, model if arguments.granite else None)


if __name__ == "__main__":
    main()
