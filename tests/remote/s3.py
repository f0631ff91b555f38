"""A real S3 server on loopback: SeaweedFS, whose program is `weed`.

`python -m tests.remote.s3 FOLDER` runs one until Ctrl-C, and prints its variables.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

INSTALLED = shutil.which("weed") is not None
HOST = "127.0.0.1"
_PORTS = [f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class S3:
    """`with S3(folder) as s3:` starts it, and leaves no process behind.

    SeaweedFS takes no writes for its first 15 seconds. So `launch` returns at once, for callers
    with other work to do, and the S3 server is a process of its own, which restarts quickly.
    """

    bucket = "kvmem"
    key, secret = "test-key", "test-secret-6f1d0c"

    def __init__(self, folder):
        self._folder = Path(folder)
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self._storage = self._server = None
        self.environment = {
            "AWS_ENDPOINT_URL": self._address("s3"),
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def url(self, prefix="cache"):
        return f"s3://{self.bucket}/{prefix}"

    def launch(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        options = {name: port for name, port in self._ports.items() if not name.startswith("s3")}
        options |= {
            "dir": ".",
            "ip": HOST,
            "master.telemetry": "false",
            "master.peers": "none",  # or it holds an election
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "filer": "true",
            "filer.localSocket": "filer.sock",
        }
        self._storage = self._storage or self._run("server", options)

    def start(self):
        """Returns once the bucket takes writes."""
        try:
            self.launch()
            # This makes the bucket. Only the very first write gets past the 15 seconds.
            for _ in range(2):
                self._wait("PUT", f"{self._address('filer')}/buckets/{self.bucket}/ready")
            self._server = self._server or self._serve()
            self._wait("GET", f"{self._address('s3')}/status")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Everything. `start` finds the same ports and data again."""
        for process in filter(None, (self._server, self._storage)):
            process.kill()
            process.wait()
        self._storage = self._server = None
        for name, port in self._ports.items():  # no option moves these
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    @contextlib.contextmanager
    def outage(self):
        """Kills the S3 server, and starts it again afterwards."""
        self._server.kill()
        self._server.wait()
        self._server = None
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Meanwhile it takes connections, and answers none."""
        self._server.send_signal(signal.SIGSTOP)
        os.waitpid(self._server.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _serve(self):
        keys = [{"accessKey": self.key, "secretKey": self.secret}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = {
            "filer": f"{HOST}:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}",
            "port": self._ports["s3.port"],
            "port.grpc": self._ports["s3.port.grpc"],
            "port.iceberg": 0,
            "config": "s3.json",
            "localSocket": "s3.sock",
        }
        return self._run("s3", options)

    def _run(self, command, options):
        flags = [f"-{name}={value}" for name, value in (options | {"ip.bind": HOST}).items()]
        environment = {"PATH": os.environ["PATH"], "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self._folder / "log", "ab") as log:
            return subprocess.Popen(
                ["weed", command, *flags], cwd=self._folder, env=environment, stdout=log, stderr=log
            )

    def _address(self, service):
        return f"http://{HOST}:{self._ports[f'{service}.port']}"

    def _wait(self, method, url):
        deadline = time.monotonic() + 120
        with httpx.Client(trust_env=False, timeout=30) as http:
            while self._storage.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if http.request(method, url, content=b"ready").is_success:
                        return
                time.sleep(0.05)
        raise RuntimeError(f"weed did not start:\n{(self._folder / 'log').read_text()[-2000:]}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with S3(sys.argv[1]) as s3, contextlib.suppress(KeyboardInterrupt):
        print("export", *(f"{name}={value}" for name, value in s3.environment.items()), flush=True)
        signal.pause()
