"""These tests run on a GPU, or with TRITON_INTERPRET=1 on the CPU."""

import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

from popxl_torch.engine.backends.cuda import cuda_backend
from popxl_torch.engine.backends.cuda.trial import KernelWarning
from popxl_torch.engine.runtime import executable

sys.path.append(str(Path(__file__).parents[2] / "runtime" / "kernels"))  # for the CPU's cases


@pytest.fixture(scope="session")
def gpu():
    """The device. For the interpreter that is the CPU, which then takes a GPU's backend."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        assert torch.cuda.is_available(), "There is no GPU. `make test-triton` needs none."
        yield torch.device("cuda", 0)
        return
    from interpreted_gpu import interpreting

    device = torch.device("cpu")
    with pytest.MonkeyPatch.context() as patch, interpreting(patch):
        backend = cuda_backend(device)._replace(capture=None)
        patch.setattr(executable, "default_backend", lambda: backend)
        yield device


@pytest.fixture(autouse=True)
def no_trial_fails():
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        yield
