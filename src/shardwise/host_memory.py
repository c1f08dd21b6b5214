"""How much memory this host has for the job, counting a container's limit."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the folder, the limit's file, the usage's file, and the cache that can be dropped.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
SPARE_SHARE = 0.06  # for the processes themselves, and the system


def host_total() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def host_available() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())])


def usable(total: int) -> int:
    return int(total * (1 - SPARE_SHARE))


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that this process is in, as under Docker or Slurm."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        top, limit_name, usage_name, cache_names = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / top / part for part in (own, *own.parents)):
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()).isdecimal():
                details = folder / "memory.stat"
                stats = dict(map(str.split, details.read_text().splitlines())) if details.exists() else {}
                cache = sum(int(stats.get(name, 0)) for name in cache_names)
                yield int(limit), int((folder / usage_name).read_text()) - cache
