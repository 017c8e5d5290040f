"""The limits that a container or a scheduler sets on this process, in cgroups of either version."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Dict, Iterator, Tuple

#: By version: the files of the limit and of the usage, and the prefix of the statistics.
_MEMORY = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_QUOTA_AND_PERIOD = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def memory_limits(root: Path = Path("/")) -> Iterator[Tuple[int, int]]:
    """Yield each limit in bytes, with the use of it that cannot be reclaimed."""
    for version, folder in _groups("memory", root):
        limit_file, usage_file, prefix = _MEMORY[version]
        limit, usage = _text(folder / limit_file), _text(folder / usage_file)
        if limit.isdigit() and usage.isdigit():
            figures = _figures(folder / "memory.stat")
            cache = sum(figures.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield int(limit), int(usage) - cache


def core_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield each quota of processor time, as the fewest cores that can use it up."""
    for version, folder in _groups("cpu", root):
        words = " ".join(_text(folder / file) for file in _QUOTA_AND_PERIOD[version]).split()
        if len(words) == 2 and all(map(str.isdigit, words)):  # No quota is "max", or -1.
            yield math.ceil(int(words[0]) / int(words[1]))


def _groups(controller: str, root: Path) -> Iterator[Tuple[int, Path]]:
    """Yield the version and folder of this process's group, and of each above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, controller) if controllers else (2, "")
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield version, root / "sys/fs/cgroup" / mount / each


def _figures(path: Path) -> Dict[str, int]:
    """Parse lines of `name value`."""
    return {name: int(value) for name, value in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
