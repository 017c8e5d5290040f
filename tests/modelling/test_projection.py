"""A projection's quantised weight and its adapter, together, against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
from harness import run_layer

from modelling import LoRA, ModelConfig
from modelling.layers.projection import Projection
from modelling.parallel.parameter import COLUMNS, ROWS
from modelling.parallel.transfer import to_host

WIDTH, RANK, ALPHA = 32, 3, 5.0


class Standalone(Projection):
    """Takes all the input features. If split by rows, it also sums the shards' results."""

    def build(self, x):
        if self.split.axis == COLUMNS:
            return self.local(x, None)
        own = self.group.scatter(x, sum(self.split.widths(self.inputs)))
        return self.group.close(self.local(own, None))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("axis", [COLUMNS, ROWS], ids=["columns", "rows"])
@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.filterwarnings("ignore:.*four-bit weights in float32")
def test_an_adapter_adds_to_a_quantised_product(bits, axis, tp, device):
    fused = device != "ipu_model"
    config = ModelConfig.from_hf(tiny_models.build("gptj").config, tp, fused=fused)
    lora = LoRA(RANK, ALPHA, targets=("q_proj", "v_proj", "out_proj"))
    config, heads = replace(config, weight_bits=bits, lora=lora), config.attention_heads
    if axis == COLUMNS:
        split, adapted = heads.column_split("qkv", tp), [0, 2]
        layer = Standalone(config, "attention.qkv", WIDTH, 3 * WIDTH, split, True, True)
    else:
        split, adapted = heads.row_split(tp), [0]
        layer = Standalone(config, "attention.output", WIDTH, WIDTH, split)

    torch.manual_seed(0)
    x, weight = torch.randn(5, WIDTH), torch.randn(layer.outputs, WIDTH) / 4
    parameters = layer.parameters()
    scheme = parameters["weight_compressed"].scheme
    parts = scheme.round(weight)
    whole = {name: torch.randn(p.shape) / 4 for name, p in parameters.items()}
    whole.update(parts)

    expected = x @ scheme.restore(parts).T + whole.get("bias", 0)
    pairs = zip(whole["adapter.down"].split(RANK, 1), whole["adapter.up"].split(WIDTH, 1))
    for section, (down, up) in zip(adapted, pairs):
        expected[:, section * WIDTH : (section + 1) * WIDTH] += x @ down @ up * ALPHA / RANK

    def mapping(variables):
        named = variables.to_dict()
        assert named.keys() == parameters.keys()
        return {v: to_host(name, whole[name], parameters[name], v) for name, v in named.items()}

    outputs = torch.tensor(run_layer(layer, device, mapping, x).outputs)
    if axis == COLUMNS:  # The outputs are split like the bias.
        outputs = parameters["bias"].join(list(outputs.transpose(1, 2))).T[None]
    tolerance = 1e-2 if bits == 4 and not fused else 1e-3  # LinearGQ decodes in float16.
    for output in outputs:
        np.testing.assert_allclose(output, expected, atol=tolerance)
