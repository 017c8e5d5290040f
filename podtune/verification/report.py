"""What a verification found, as a table and as JSON."""

import math
import textwrap
from itertools import groupby
from typing import Any, Dict, List, NamedTuple, Optional

from podtune.verification.checks import Check

_LINE = 80  # characters
_TABLES = {
    "layer": ("output", "input gradient", "weight gradients"),
    "end to end": ("logits", "loss", "gradient norm"),
}


class Report(NamedTuple):
    model: str
    device: str
    precision: str
    tp: int
    dp: int
    processes: int
    sequence_length: int
    checks: List[Check]  # The layers come first, in order.
    notes: List[str]  # on what did not fit in memory
    kernels: Dict[str, List[str]]  # The ops for which each ran, in any process.

    @property
    def departure(self) -> Optional[Check]:
        return next((check for check in self.checks if not check.passed), None)

    def as_json(self) -> Dict[str, Any]:
        return {
            **self._asdict(),
            "checks": [_check_as_json(check) for check in self.checks],
            "passed": self.departure is None,
            "first_departure": self.departure and self.departure.part,
        }

    def as_text(self) -> str:
        layout = f"tp {self.tp}" + f" and dp {self.dp}" * (self.dp > 1)
        layout += f" in {self.processes} processes" * (self.processes > 1)
        lines = [
            f"{self.model} at {layout} on {self.device} in {self.precision}, beside "
            "Transformers in float32.",
            f"Relative differences on two sequences of {self.sequence_length} tokens, "
            "and their tolerances:",
        ]
        width = max(12, *(len(check.part) + 2 for check in self.checks))
        for title, columns in _TABLES.items():
            lines += ["", _row(title.ljust(width), *columns)]
            shown = (check for check in self.checks if check.quantity in columns)
            for part, checks in groupby(shown, lambda check: check.part):
                cells = {check.quantity: _cell(check) for check in checks}
                lines.append(
                    _row(part.ljust(width), *(cells.get(column, "") for column in columns))
                )
        failed = sum(not check.passed for check in self.checks)
        verdict = f"{failed} of {len(self.checks)} checks failed." if failed else "All agree."
        return "\n".join([*lines, "", *self._kernel_lines(), verdict])

    def _kernel_lines(self) -> List[str]:
        if not self.kernels:
            return [] if self.device.startswith("ipu") else ["Every op ran in its plain form.", ""]
        width = max(map(len, self.kernels)) + 2
        lines = ["These kernels ran in place of plain forms. --kernels plain leaves them out."]
        for name, ops in self.kernels.items():
            wrapper = textwrap.TextWrapper(_LINE, name.ljust(width), " " * width)
            lines += wrapper.wrap(", ".join(ops))
        return [*lines, ""]

    def mismatch(self) -> Optional[str]:
        """Describe the first check that failed, if one did."""
        check = self.departure
        if check is None:
            return None
        tensor = f" ({check.tensor})" if check.tensor else ""
        found = f"a relative difference of {check.difference:.1e}"
        return (
            f"The first departure from Transformers is in {check.part}, at its "
            f"{check.quantity}{tensor}: "
            f"{found if math.isfinite(check.difference) else 'values that are not finite'}, "
            f"where {check.tolerance:.1e} is allowed."
        )


def _check_as_json(check: Check) -> Dict[str, Any]:
    difference = check.difference if math.isfinite(check.difference) else None
    return {**check._asdict(), "difference": difference, "passed": check.passed}


def _cell(check: Check) -> str:
    sign, mark = ("<", "") if check.passed else (">", " FAIL")
    return f"{check.difference:.1e} {sign} {check.tolerance:.1e}{mark}"


def _row(title: str, *cells: str) -> str:
    return (title + "".join(cell.ljust(24) for cell in cells)).rstrip()
