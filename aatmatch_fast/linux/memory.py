"""How much memory a device has to spare."""

from pathlib import Path

import torch

from aatmatch_fast.linux import cgroups


def free_bytes(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    words = (root / "proc/meminfo").read_text().split()
    available = int(words[words.index("MemAvailable:") + 1]) * 1024
    return int(min(available, cgroups.memory_limit(root)))
