"""Run the GPU's tests and benchmark, and print a report to send us. It needs no network.

From a checkout: python -m benchmarks.gpu
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Dict, List, Optional, Sequence

import popxl_torch

from . import limits

if TYPE_CHECKING:
    from .gpu_rows import Bench, Result

_ROOT = Path(__file__).resolve().parents[1]
TESTS = [
    "tests/gpu/kernels/test_gpu_kernels.py",
    "tests/gpu/kernels/test_gpu_models.py",
    "tests/gpu/test_flow.py",
    "tests/app/programs/test_placement.py::test_a_gpu_repeats_its_dropout_in_half_precision",
]
_TESTS_SECONDS, _LAST_START = 300, 480  # so that all is over in ten minutes
_TARGETS = {"FLOP/s": 0.45, "B/s": 0.70}
_TOLERANCE = 0.1  # In half precision, logits drift by a few hundredths over 28 blocks.


def main(arguments: Optional[Sequence[str]] = None) -> int:
    """Return 1 if a test or a row failed, or a kernel its trial. A missed target is only shown."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--kernels", choices=["auto", "plain"], default="auto")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark's code on the CPU")
    options, start = parser.parse_args(arguments), time.monotonic()
    popxl_torch.activate()
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        parser.exit(
            1, "This needs a GPU and a CUDA build of PyTorch. `make test-triton` does not.\n"
        )
    print(*_machine(options.tiny), sep="\n", flush=True)
    faults = []
    if options.only != "benchmark" and not options.tiny:
        faults += _run_tests(TESTS, _TESTS_SECONDS)
    if options.only != "tests":
        faults += _run_benchmark(_bench(options.tiny, options.kernels), options.tiny, start)
    print(
        "", *faults or ["Nothing failed."], f"That took {time.monotonic() - start:.0f} s.", sep="\n"
    )
    return int(bool(faults))


def _machine(tiny: bool) -> List[str]:
    import torch

    def version(name: str) -> str:
        try:
            return f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            return f"no {name}"

    software = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}"]
    software += map(version, ("torch", "triton", "transformers"))
    device = "The CPU, with a tiny model. These figures say nothing of a GPU."
    if not tiny:
        gpu = torch.cuda.get_device_properties(0)
        device = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return ["podtune's GPU report", device, ", ".join(software)]


def _run_tests(tests: Sequence[str], seconds: float) -> List[str]:
    """Run them in other processes, since a kernel's fault can leave CUDA unusable."""
    if not (find_spec("pytest") and find_spec("hypothesis")):
        return ["The tests did not run. They need: pip install pytest pytest-xdist hypothesis"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *tests]
    if find_spec("xdist"):  # Most of their time goes to compiling kernels.
        command += ["--numprocesses", "auto", "--maxprocesses", "6"]
    print("\nTests", flush=True)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    try:
        status = subprocess.call(command, cwd=_ROOT, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        return [f"The tests were stopped after {seconds} s. A second run finds kernels compiled."]
    return ["Some tests failed."] if status else []


def _bench(tiny: bool, kernels: str) -> "Bench":
    import torch

    from podtune.device import choose_device

    from .gpu_rows import Bench

    device = choose_device(*(("cpu", "float32") if tiny else ("cuda", "auto")))
    memory = float("inf") if tiny else torch.cuda.mem_get_info()[0]
    return Bench.of(replace(device, kernels=kernels), memory, tiny)


def _run_benchmark(bench: "Bench", tiny: bool, start: float) -> List[str]:
    from popxl_torch.engine.backends.cuda.trial import KernelWarning

    device, faults = bench.device, []
    measured = limits.matmul(device.name, device.precision, tiny), limits.memory(device.name, tiny)
    peaks = {unit: peak for peak, unit in measured}
    print(
        f"\n{'A tiny GPT-J' if tiny else 'The shape of GPT-J 6B'} in {device.precision}.", end=" "
    )
    print("Peaks, as measured here:", " and ".join(_rate(*each) for each in measured))
    _print_row("", "tokens/s", "Transformers", "difference", "rate", "of peak (target)")
    with device.kernels_used() as used, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelWarning)
        for name, row in bench.rows().items():
            try:
                if time.monotonic() - start > _LAST_START:
                    raise TimeoutError("no time is left. Give --only benchmark")
                for result in row():
                    faults += _show(result, peaks)
            except Exception as error:  # The other rows may still tell us something.
                faults.append(f"The row for {name} failed. {type(error).__name__}: {error}")
    print("\nKernels that ran" if used else "\nEvery op ran in its plain form.")
    for kernel in sorted({name for name, _ in used}):
        print(f"{kernel}: {', '.join(sorted(op for name, op in used if name == kernel))}")
    return faults + [str(each.message) for each in caught if each.category is KernelWarning]


def _show(result: "Result", peaks: Dict[str, float]) -> List[str]:
    title, tokens, work, unit, seconds, peer_seconds, difference = result
    speeds = (f"{tokens / each:,.1f}" if each else "" for each in (seconds, peer_seconds))
    share = f"{work / seconds / peaks[unit]:.0%} ({_TARGETS[unit]:.0%})"
    shown = "" if difference is None else f"{difference:.1e}"
    _print_row(title, *speeds, shown, _rate(work / seconds, unit), share)
    agrees = difference is None or difference <= _TOLERANCE
    return [] if agrees else [f"{title}: the results differ from Transformers'."]


def _rate(amount: float, unit: str) -> str:
    prefix, factor = ("T", 1e12) if amount >= 1e13 else ("G", 1e9)
    return f"{amount / factor:,.1f} {prefix}{unit}"


def _print_row(title: str, *cells: str) -> None:
    widths = 10, 14, 12, 16, 18
    print(title.ljust(30) + "".join(map(str.rjust, cells, widths)), flush=True)


if __name__ == "__main__":
    sys.exit(main())
