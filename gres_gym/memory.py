"""Refusing work that would not fit in memory, before it starts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from gres_gym.errors import UsageError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In versions 2 and 1: the folder, the limit, the usage, and the part of the usage that is reclaimable cache.
_LAYOUTS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _container_headroom() -> Iterator[int]:
    """What each Linux control group around this process still allows. psutil sees only the machine."""
    groups = [Path("/")]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2]) for line in OWN_CGROUPS.read_text().splitlines()]
    for group in {parent.relative_to("/") for own in groups for parent in (own, *own.parents)}:
        for controller, limit, usage, cache in _LAYOUTS:
            folder = CGROUPS / controller / group
            with suppress(OSError, ValueError):  # No such group, or its limit is "max".
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                with suppress(OSError):
                    free += int(dict(map(str.split, (folder / "memory.stat").read_text().splitlines())).get(cache, 0))
                yield free


def free_bytes(device: str | None = None) -> int:
    if device and device.startswith("cuda"):
        import torch

        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *_container_headroom()])


def check_memory(needs: Mapping[str, float], device: str | None = None) -> None:
    """`needs` gives bytes by cause, and each cause names the settings that it grows with."""
    needed, free = sum(needs.values()), free_bytes(device)
    if needed > free:
        where = f"on {device}" if device and device != "cpu" else "of memory"
        raise UsageError(
            f"these settings need about {needed / 2**30:,.1f} GiB {where}, mostly for "
            f"{max(needs, key=lambda name: needs[name])}, and {free / 2**30:.1f} GiB are free; make that smaller"
        )
