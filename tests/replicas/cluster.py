"""A Ray cluster on loopback, in processes of its own, that runs one Serve config."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CPUS = 2


class Cluster:
    """`with Cluster(folder, port, args, variables)` serves `kvmem.ray:app` with those `args`."""

    def __init__(self, folder, port, args, variables):
        self.url = f"http://127.0.0.1:{port}"
        self._folder = folder
        application = {"name": "kvmem", "import_path": "kvmem.ray:app", "args": args}
        # Shorter than Ray's 2 s between two looks at a replica that is stopping.
        application["deployments"] = [
            {"name": name, "graceful_shutdown_wait_loop_s": 0.1} for name in ("front", "engine")
        ]
        config = {"http_options": {"host": "127.0.0.1", "port": port}}
        (folder / "serve.yaml").write_text(json.dumps(config | {"applications": [application]}))
        # Without this file in HOME, Ray asks three clouds' metadata services where it runs,
        # even with usage statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._variables = variables | {
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
            # On a busy machine, Ray would otherwise kill its workers or starve them.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
        }

    def caches(self):
        """Maps the process id of each replica, dead ones too, to its cache folder."""
        return {int(path.name): path for path in (self._folder / "caches").iterdir()}

    def __enter__(self):
        log = self._folder / "log"
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                cwd=self._folder,
                env=os.environ | self._variables,
            )
        try:
            while not (ready := self._folder / "listening.json").exists():
                assert self._process.poll() is None, log.read_text()[-5000:]
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise
        self.listening = json.loads(ready.read_text())
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Gracefully."""
        self._process.stdin.close()
        try:
            self._process.wait(300)
        finally:
            self._process.kill()


def set_up_worker():
    """Runs first in each of Ray's workers."""
    from ray._common import tls_utils

    # As if each replica had a machine to itself.
    os.environ["KVMEM_CACHE_DIR"] = str(Path.home() / "caches" / str(os.getpid()))
    # Serve has no setting for the address of a replica's gRPC port, and opens it to all.
    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
    signal.signal(signal.SIGUSR1, _break_engine)


def _break_engine(*_):
    from kvmem_core.engine.lifetime import workers

    for worker in workers:
        worker._inbox.put(lambda: 1 / 0)


def _serve():
    import ray
    from ray import serve
    from ray.serve.scripts import cli

    cli(["run", "--non-blocking", "serve.yaml"], standalone_mode=False)
    deadline = time.monotonic() + 400
    while (status := serve.status().applications["kvmem"]).status != "RUNNING":
        assert status.status != "DEPLOY_FAILED" and time.monotonic() < deadline, status
        time.sleep(0.1)
    # This waits for a CPU, and takes the first dead replica's before Serve can replace it.
    squatter = ray.remote(num_cpus=1)(lambda: time.sleep(3600)).remote()
    Path("partial.json").write_text(json.dumps(_listening()))
    os.rename("partial.json", "listening.json")
    sys.stdin.read()  # also ends if pytest is killed
    serve.shutdown()
    ray.cancel(squatter, force=True)


def _listening():
    import psutil  # Ray brings it

    addresses = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses += [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    return addresses


def _main():
    import ray

    # Not under pytest's folder, where the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as scratch:
        ray.init(
            "local",
            num_cpus=CPUS,
            num_gpus=0,
            resources={"TPU": 0},  # a TPU that is found is looked up in Google's metadata
            include_dashboard=False,
            object_store_memory=100 << 20,
            runtime_env={"worker_process_setup_hook": f"{__spec__.name}.set_up_worker"},
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        try:
            _serve()
        finally:
            ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    _main()
