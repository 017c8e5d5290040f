"""Two hosts must notice any tensor in which their models differ."""

import tiny_models

from modelling import ModelConfig, checkpoint_shapes
from podtune.model_files.tensor_files import ComputedTensors
from podtune.model_files.weights import Weights


def test_every_tensor_counts():
    model = tiny_models.build("gpt2", num_hidden_layers=3)
    config, state = ModelConfig.from_hf(model.config), model.state_dict()

    def fingerprint(changed):
        file = ComputedTensors(checkpoint_shapes(config), lambda n: state[n] + (n == changed))
        return Weights("model", [file], config).fingerprint()

    names = [None, *checkpoint_shapes(config)]
    assert len(set(map(fingerprint, names))) == len(names)
