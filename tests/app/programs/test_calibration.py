"""The moments of the linears' inputs, against hooks in Transformers."""

import pytest
import tiny_models
import torch
from stepping import batch_for, reader_of, reference_logits

from modelling.tensors import schemes_of
from podtune.device import Device
from podtune.programs.calibration import input_moments

EVERY_FAMILY = (*tiny_models.ALL_FAMILIES, *tiny_models.LLAMA_FAMILIES, "flan_t5", "bart", "marian")


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_linear_gets_the_moments_of_its_real_tokens(family):
    model, device = tiny_models.build(family), Device("cpu", "float32")
    config = device.model_config(model.config.to_dict(), 1)
    batch, examples = batch_for(model, 1)
    assert (batch.segments == 0).any()
    rows = [
        type(batch)(*(t if t is None else t[[row]] for t in batch))
        for row in range(len(batch.tokens))
    ]
    found = dict(input_moments(config, device, reader_of(model), rows))
    rounded = device.model_config(model.config.to_dict(), 1, quantize="int4")
    assert found.keys() == schemes_of(rounded).keys() - {"head"}

    seen = {path: [] for path in found}
    for path, inputs in seen.items():
        module = model.get_submodule(config.stored(f"{path}.weight").names[0][: -len(".weight")])
        module.register_forward_pre_hook(lambda _, given, own=inputs: own.append(given[0][0]))
    with torch.no_grad():
        reference_logits(model, examples)
    for path, inputs in seen.items():
        expected = torch.cat(inputs).T @ torch.cat(inputs)
        assert (found[path] - expected).norm() < 1e-4 * expected.norm(), path
