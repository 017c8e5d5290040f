"""Fixtures shared by every test."""

import functools
import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import popxl_torch

popxl_torch.activate()
# A shell's background jobs ignore Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "podtune",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("podtune")


def pytest_sessionstart():
    from podtune.garbage import collect_less

    collect_less()


def pytest_collection_finish():
    gc.freeze()  # What is imported by now stays to the end.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps token caches out of the user's own, while downloads stay where they are."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def threads():
    """For the compiled kernels, since `make test` gives each process one thread."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["ipu_model", "cpu"])
def device(request):
    """What `popxl.Session` takes for strict mode, then for fast mode."""
    if request.param == "ipu_model":
        return "ipu_model"
    from popxl_torch.fast import Device

    return Device("cpu")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Maps a family to a folder holding `tiny_models.build(family)`. Copy it before changing it."""
    import tiny_models

    @functools.lru_cache(maxsize=None)
    def folder(family):
        return tiny_models.save(tiny_models.build(family), tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def downloaded():
    """Maps a name on the Hub to itself, once downloaded. Only CI insists that downloads work."""
    from huggingface_hub import hf_hub_download

    def download(name):
        try:
            hf_hub_download(name, "model.safetensors")
        except OSError as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(f"{name} cannot be downloaded: {error}")
        return name

    return download


@pytest.fixture(scope="session")
def real_model(downloaded):
    return downloaded("EleutherAI/gpt-neo-125m")
