"""The limits that Linux's control groups put on this process, as in a container or a Slurm job."""

import contextlib
import math
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def memory_limit(root: Path = ROOT, membership: Path = MEMBERSHIP) -> float:
    """Return the tightest limit, in bytes, on this process's cgroup or any above it."""
    limit = math.inf
    for folder in _folders("memory", root, membership):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limit = min(limit, int((folder / name).read_text()))
    return limit


def cpu_quota(root: Path = ROOT, membership: Path = MEMBERSHIP) -> float:
    """Return the tightest limit, in processors, on this process's cgroup or any above it."""
    limit = math.inf
    for folder in _folders("cpu", root, membership):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    limit = min(limit, int(quota) / int(period))
    return limit


def _folders(controller: str, root: Path, membership: Path) -> set[Path]:
    """List this process's cgroups and their parents. Version 1 has a tree for each controller."""
    folders = {root, root / controller}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            tree = root / controller if controllers else root
            group = Path(path.lstrip("/"))
            folders |= {tree / part for part in (group, *group.parents)}
    return folders
