"""Running a client with its settings, or writing that run as a shell script."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import platformdirs

from kvmem_core.cli.launch.clients import MakeSettings
from kvmem_core.cli.launch.servers import Endpoint


def run(client: str, make: MakeSettings, endpoint: Endpoint, arguments: Sequence[str]) -> int:
    """Run the client on this terminal, and return its exit status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="kvmem-launch-") as folder:  # for its owner alone
        settings = make(endpoint, Path(folder))
        for path, text in settings.files.items():
            path.write_text(text, "utf-8")
        command = [client, *settings.arguments, *arguments]
        environment = os.environ | settings.environment | _no_proxy(endpoint)
        try:
            child = subprocess.Popen(command, env=environment)
        except OSError as error:
            raise click.ClickException(f"cannot run {client}: {error.strerror}") from error
        with _signals_left_to(child):
            status = child.wait()
    return status if status >= 0 else 128 - status


def script(client: str, make: MakeSettings, endpoint: Endpoint, arguments: Sequence[str]) -> str:
    """Return shell commands that do what `run` does."""
    folder = platformdirs.user_state_path("kvmem") / "launch"
    settings = make(endpoint, folder)
    lines = []
    for path, text in settings.files.items():
        lines.append(shlex.join(["mkdir", "-p", "-m", "700", str(folder)]))
        lines += [f"cat > {shlex.quote(str(path))} <<'END'", text, "END"]
    for name, value in (settings.environment | _no_proxy(endpoint)).items():
        lines.append(f"{name}={shlex.quote(value)} \\")
    lines.append(shlex.join([client, *settings.arguments, *arguments]))
    return "\n".join(lines)


def _no_proxy(endpoint: Endpoint) -> dict[str, str]:
    """Clients would send even a request for loopback, source code and all, to the user's proxy."""
    if not endpoint.is_local:
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = exempt if exempt == "*" else f"{exempt},{endpoint.host}".lstrip(",")
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@contextlib.contextmanager
def _signals_left_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """The client decides when to stop, and the server has to last until then."""

    def handle(number: int, _: object) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends it those itself
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
