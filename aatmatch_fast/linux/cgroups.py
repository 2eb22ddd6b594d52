"""The limits that a container or a cluster's scheduler has set, in either version of cgroups."""

import math
from collections.abc import Iterator
from pathlib import Path

_UNLIMITED = ("max", "-1")


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes, or infinity."""
    limits = [*_values(root, "memory.max"), *_values(root, "memory.limit_in_bytes")]
    return min((int(limit) for (limit,) in limits), default=math.inf)


def cpu_limit(root: Path = Path("/")) -> float:
    """In cores, or infinity."""
    limits = [*_values(root, "cpu.max"), *_values(root, "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((int(quota) / int(period) for quota, period in limits), default=math.inf)


def _values(root: Path, *names: str) -> Iterator[list[str]]:
    """The words of these files, for each group around this process that sets them."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            if (folder / names[0]).exists():
                words = [word for name in names for word in (folder / name).read_text().split()]
                if words[0] not in _UNLIMITED:
                    yield words
