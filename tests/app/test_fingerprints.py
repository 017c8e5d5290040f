"""Two hosts must notice any tensor in which their models differ."""

from contextlib import nullcontext
from types import SimpleNamespace

import tiny_models

from modelling import ModelConfig, checkpoint_shapes
from podtune.fingerprints import of_weights


def test_every_tensor_counts():
    model = tiny_models.build("gpt2", num_hidden_layers=12)
    config, state = ModelConfig.from_hf(model.config), model.state_dict()

    def fingerprint(changed):
        reader = nullcontext(lambda name: state[name] + (name == changed))
        return of_weights(SimpleNamespace(reading=lambda _: reader), config)

    names = [None, *checkpoint_shapes(config)]
    assert len(set(map(fingerprint, names))) == len(names)
