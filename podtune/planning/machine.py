"""How much memory and disk space there is for a job."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Dict, Iterator, NamedTuple, Optional, Tuple

import torch

#: By version of cgroups: the folder, the limit, the usage, and the prefix of the statistics.
_CGROUP_2 = ("", "memory.max", "memory.current", "")
_CGROUP_1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class Room(NamedTuple):
    """Bytes in each place. None is unknown, and so never too little."""

    host: Optional[int] = None
    accelerator: Optional[int] = None
    scratch: Optional[int] = None
    output: Optional[int] = None
    one_disk: bool = False  # whether the last two are the same space


class Machine(NamedTuple):
    free: Room
    total: Room  # what does not change from one start of a job to the next
    gpus: int = 0


UNKNOWN_MACHINE = Machine(Room(), Room())


def this_machine(device: str, scratch: Path, output: Optional[Path] = None) -> Machine:
    free, total = host_memory()
    scratch, output = nearest_existing(scratch), output and nearest_existing(output)
    free_room = Room(
        host=free,
        scratch=shutil.disk_usage(scratch).free,
        output=shutil.disk_usage(output).free if output else None,
        one_disk=output is not None and output.stat().st_dev == scratch.stat().st_dev,
    )
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    free_there, total_there = torch.cuda.mem_get_info() if gpus else (None, None)
    return Machine(free_room._replace(accelerator=free_there), Room(total, total_there), gpus)


def host_memory(root: Path = Path("/")) -> Tuple[int, int]:
    """Free and total. Free includes the page cache, and what this process has taken so far."""
    system = _figures(root / "proc/meminfo")
    total = system.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = system.get("MemAvailable", total)
    for limit, used in _cgroup_limits(root):
        free, total = min(free, max(0, limit - used)), min(total, limit)
    return min(total, free + _figures(root / "proc/self/status").get("RssAnon", 0)), total


def _cgroup_limits(root: Path) -> Iterator[Tuple[int, int]]:
    """The limit of this process's group and of each above it, with what cannot be reclaimed."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_1 if controllers else _CGROUP_2
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
            limit, usage = _text(folder / limit_file), _text(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                figures = _figures(folder / "memory.stat")
                cache = sum(figures.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit), int(usage) - cache


def _figures(path: Path) -> Dict[str, int]:
    """The numbers in one of Linux's files of `name value [kB]`, with sizes in bytes."""
    rows = (line.split() for line in _text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def nearest_existing(folder: Path) -> Path:
    """The folder, or the nearest above it that has been made."""
    folder = folder.absolute()
    return next(each for each in (folder, *folder.parents) if os.path.exists(each))
