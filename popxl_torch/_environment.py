"""Put this runtime on the path of a program and its subprocesses, and read its variables."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Optional

DEVICE = "POPXL_TORCH_DEVICE"
LISTING = "POPXL_TORCH_LISTING"
PROFILE = "POPXL_TORCH_PROFILE"

API_FOLDER = str(Path(__file__).parent / "api")
_FOLDERS = [API_FOLDER, str(Path(__file__).parent / "_path")]
_WITHOUT_ADDONS = str(Path(__file__).parent / "_without_addons")


class SettingError(ValueError):
    """An environment variable asks for what cannot be done."""


def activate() -> None:
    if API_FOLDER in sys.path or _WITHOUT_ADDONS in sys.path:
        return
    if _is_installed("popxl"):
        sys.path.append(_WITHOUT_ADDONS)  # It is reached only if the SDK's addons are missing.
    elif any(map(_is_installed, ("popxl_addons", "popart", "popdist"))):
        sys.path.insert(0, API_FOLDER)  # The SDK is not enabled, and these would fail on ours.
    else:
        sys.path.append(API_FOLDER)


def _is_installed(package: str) -> bool:
    """Return whether a package can be imported. A folder without `__init__.py` does not count."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def take_over() -> None:
    """Check the environment variables, and put this runtime before any SDK on the path."""
    fast_device()
    for variable in (LISTING, PROFILE):
        is_on(variable)
    sys.path[:] = _FOLDERS + [entry for entry in sys.path if entry not in _FOLDERS]
    inherited = os.environ.get("PYTHONPATH")
    others = [e for e in inherited.split(os.pathsep) if e not in _FOLDERS] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(_FOLDERS + others)


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise SettingError(f"{variable} is 1 or 0, not {value!r}.")
    return value == "1"


def fast_device() -> Optional[str]:
    """Return the PyTorch device that POPXL_TORCH_DEVICE names, or None for strict mode."""
    value = os.environ.get(DEVICE, "")
    if value in ("", "strict"):
        return None
    if value == "cpu":
        return value
    if not re.fullmatch(r"cuda(:[0-9]+)?", value):
        raise SettingError(
            f"{DEVICE} is strict, or for fast mode cpu, cuda or cuda:N, not {value!r}."
        )
    import torch

    count = torch.cuda.device_count()
    own = os.environ.get("LOCAL_RANK", "0") if count > 1 else "0"  # A task may see only its own.
    index = int(value.partition(":")[2] or own)
    if not count:
        raise SettingError(
            f"{DEVICE}={value} needs a GPU and a CUDA build of PyTorch. {DEVICE}=cpu works here."
        )
    if index >= count:
        raise SettingError(
            f"{DEVICE}={value} asks for GPU {index}, but the last one here is cuda:{count - 1}."
        )
    return f"cuda:{index}"
