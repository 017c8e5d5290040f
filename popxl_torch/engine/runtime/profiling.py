"""The time and memory of runs, by graph, by op, by kernel and by line of the user's program."""

import atexit
import contextlib
import functools
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Tuple

_MOST_ROWS = 20


class Loop(NamedTuple):
    name: str  # its body's graph, and its line
    obstacle: str  # why it is not captured, or nothing if it is

    @property
    def status(self) -> str:
        return f"not captured: {self.obstacle}" if self.obstacle else "captured"


class Site(NamedTuple):
    graphs: Tuple[str, ...]  # from the main graph to the one that holds the op
    op: str
    kernel: str
    line: str
    loop: Optional[Loop]  # the innermost around it, in fast mode


@dataclass
class Cost:
    """Time, and the bytes of ops' results. Views and writes in place take none."""

    calls: int = 0  # of ops
    seconds: float = 0.0
    allocated: int = 0  # summed over the calls
    peak: int = 0  # the most that a run's results held at once, as one of these calls ended

    def add(self, other: "Cost") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.allocated += other.allocated
        self.peak = max(self.peak, other.peak)


class Profile:
    """Tables of `Cost`s, as dictionaries with the slowest first. `str` gives all as text."""

    def __init__(self) -> None:
        self.runs = 0
        #: The bytes of the variables and full remote buffers of the largest Session that ran.
        self.stored = 0
        self._costs: Dict[Site, Cost] = defaultdict(Cost)

    @property
    def total(self) -> Cost:
        return self._grouped(lambda site: [""]).get("", Cost())

    @property
    def by_graph(self) -> Dict[str, Cost]:
        """A graph's cost includes that of the graphs that it calls."""
        return self._grouped(lambda site: site.graphs)

    @property
    def by_op(self) -> Dict[str, Cost]:
        return self._grouped(lambda site: [site.op])

    @property
    def by_kernel(self) -> Dict[str, Cost]:
        """The keys are like "matmul: onednn". An op's own PyTorch function is called "plain"."""
        return self._grouped(lambda site: [f"{site.op}: {site.kernel}"])

    @property
    def loops(self) -> Dict[str, str]:
        """For each loop that ran in fast mode, "captured", or "not captured: " and the reason."""
        return {site.loop.name: site.loop.status for site in self._costs if site.loop}

    @property
    def by_line(self) -> Dict[str, Cost]:
        return self._grouped(lambda site: [site.line] if site.line else [])

    def __str__(self) -> str:
        total = self.total
        if not total.calls:
            return "No Session ran."
        summary = (
            f"Runs: {self.runs:,}. Time in ops: {total.seconds * 1e3:,.2f} ms. "
            f"Variables and buffers: {_size(self.stored)}. Peak of results: {_size(total.peak)}."
        )
        lines = {_shortened(line): cost for line, cost in self.by_line.items()}
        tables = {
            "Graph, with its callees": self.by_graph,
            "Op": self.by_op,
            "Kernel": self.by_kernel,
            "Line": lines,
        }
        parts = [summary, *(_table(*table, total.seconds) for table in tables.items())]
        loops = [_shortened(f"Loop {name}: {status}") for name, status in self.loops.items()]
        return "\n\n".join([*parts, "\n".join(loops)] if loops else parts)

    def _grouped(self, keys_of: Callable[[Site], Iterable[str]]) -> Dict[str, Cost]:
        groups: Dict[str, Cost] = defaultdict(Cost)
        for site, cost in self._costs.items():
            for key in keys_of(site):
                groups[key].add(cost)
        return dict(sorted(groups.items(), key=lambda group: -group[1].seconds))


#: The profiles that are being recorded.
active: List[Profile] = []


@contextlib.contextmanager
def recording() -> Iterator[Profile]:
    profile = Profile()
    active.append(profile)
    try:
        yield profile
    finally:
        active.remove(profile)


@functools.lru_cache(maxsize=None)
def record_until_exit() -> None:
    profile, title = Profile(), f"popxl_torch: profile of process {os.getpid()}"
    active.append(profile)
    atexit.register(lambda: sys.stderr.write(f"\n{title}\n{profile}\n"))


def count_run(stored: int) -> None:
    for profile in active:
        profile.runs += 1
        profile.stored = max(profile.stored, stored)


def count_call(site: Site, cost: Cost) -> None:
    for profile in active:
        profile._costs[site].add(cost)


def _table(title: str, costs: Dict[str, Cost], seconds: float) -> str:
    shown = list(costs.items())[:_MOST_ROWS]
    rows = [["ms", "Share", "Op calls", "Allocated", "Peak", title]]
    for name, cost in shown:
        time = [f"{cost.seconds * 1e3:,.2f}", f"{cost.seconds / (seconds or 1):.1%}"]
        rows.append([*time, f"{cost.calls:,}", _size(cost.allocated), _size(cost.peak), name])
    widths = [max(map(len, column)) for column in zip(*rows)][:-1]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]
    if len(costs) > len(shown):
        lines.append(f"and {len(costs) - len(shown)} more")
    return "\n".join(lines)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def _shortened(text: str) -> str:
    """Make the paths under the working directory relative."""
    return re.sub(f"(^| at ){re.escape(os.path.join(os.getcwd(), ''))}", r"\1", text)
