"""A finished row as a record for the results file, and as lines of a Markdown table."""

import statistics
from pathlib import Path
from typing import Any, Dict, List, Mapping

from .harness import Measurement
from .rows import OURS, Row, Target

_COLUMNS = ["Work", "Program", "Seconds (range)", "Tokens/s", "Peak GiB", "Share of the limit"]
_COLUMNS += ["podtune's speed (range)", "Target", "Same result"]
HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"

RESULTS = Path("runs/benchmarks.jsonl")

Record = Dict[str, Any]


def record_of(row: Row, found: Mapping[str, Measurement], absent: Mapping[str, str]) -> Record:
    limit, unit = row.limit() if row.limit else (None, None)
    agreements = row.check(found)
    programs = {
        name: {
            "seconds": own.seconds,
            "peak_gib": own.peak_gib,
            "share": limit and row.entries[name].cost / own.median / limit,
            "agrees": agreements[name].holds,
            "result": agreements[name].detail,
        }
        for name, own in found.items()
    }
    return {
        "title": row.title,
        "tokens": row.tokens,
        "limit": limit,
        "unit": unit,
        "programs": programs,
        "absent": dict(absent),
        "comparisons": [
            _compare(target, found[target.program], found[target.against])
            for target in row.targets
            if target.program in found and target.against in found
        ],
    }


def _compare(target: Target, own: Measurement, other: Measurement) -> Record:
    # Round by round, since a shared machine's speed drifts.
    ratios = [theirs / ours for theirs, ours in zip(other.seconds, own.seconds)]
    return {
        "program": target.program,
        "against": target.against,
        "speed": statistics.median(ratios),
        "range": [min(ratios), max(ratios)],
        "memory": own.peak_gib / other.peak_gib,
        "speed_target": target.speed,
        "memory_target": target.memory,
    }


def lines_of(record: Record) -> List[str]:
    """A comparison stands in the peer's line, or in that of tp 2."""
    comparisons = {
        each["against" if each["against"] != OURS else "program"]: each
        for each in record["comparisons"]
    }
    table = []
    for name, own in record["programs"].items():
        median, compared = statistics.median(own["seconds"]), comparisons.get(name)
        limit = record["limit"] and f"{record['limit'] / 1e9:.0f} G{record['unit']}"
        table.append(
            [
                name,
                _spread(median, min(own["seconds"]), max(own["seconds"])),
                f"{record['tokens'] / median:.1f}" if record["tokens"] else "",
                f"{own['peak_gib']:.2f}",
                f"{own['share']:.0%} of {limit}" if limit else "",
                _spread(compared["speed"], *compared["range"]) if compared else "",
                _verdict(compared) if compared else "",
                f"{'yes' if own['agrees'] else 'NO'}: {own['result']}",
            ]
        )
    table += [[name, why, *[""] * 6] for name, why in record["absent"].items()]
    return [f"| {record['title']} | {' | '.join(cells)} |" for cells in table]


def _spread(median: float, least: float, most: float) -> str:
    return f"{median:.2f} ({'one round' if least == most else f'{least:.2f} to {most:.2f}'})"


def _verdict(compared: Record) -> str:
    speed, memory, parts = compared["speed_target"], compared["memory_target"], []
    if speed:
        parts.append(f"{speed:g}: {'held' if compared['speed'] >= speed else 'missed'}")
    if memory:
        verdict = "held" if compared["memory"] <= memory else "missed"
        parts.append(f"memory {memory:g}: {verdict} at {compared['memory']:.2f}")
    return "; ".join(parts)
