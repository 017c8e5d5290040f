import shutil

import pytest

from podtune.device import choose_device
from podtune.model_files.source import open_model


class Recorder:
    """Stands in for a program, and keeps what it is given."""

    def __init__(self, names):
        self.names = names

    def load(self, read):
        self.tensors = {name: read(name) for name in self.names}


@pytest.fixture
def configure():
    return lambda source: choose_device("cpu", "float32").model_config(source.hf_config, 1)


@pytest.fixture
def read_model(configure):
    """Maps the arguments of `open_model` to every tensor that a program would get."""
    from modelling import checkpoint_shapes

    def read(model, revision=None, tokenizer=None):
        source = open_model(str(model), revision, tokenizer)
        config = configure(source)
        recorder = Recorder(checkpoint_shapes(config))
        source.weights(config).load_into(recorder)
        return recorder.tensors

    return read


@pytest.fixture
def copy_model(model_folder, tmp_path):
    return lambda family="gptj": shutil.copytree(model_folder(family), tmp_path / family)
