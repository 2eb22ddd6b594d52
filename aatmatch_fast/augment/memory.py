"""How much memory a device has to spare."""

from collections.abc import Iterator
from pathlib import Path

import torch


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    words = (root / "proc/meminfo").read_text().split()
    available = int(words[words.index("MemAvailable:") + 1]) * 1024
    return min([available, *_group_limits(root)])


def _group_limits(root: Path) -> Iterator[int]:
    """The limits that a container or a cluster's scheduler has set, in either version of cgroups."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()) != "max":
                yield int(limit)
