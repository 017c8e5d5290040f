"""The example in the architecture page runs, and gives what Transformers gives."""

import re
from pathlib import Path

import numpy as np
import torch


def test_the_feed_forward_example():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    expected = names["mlp"](torch.ones(4, 3, 64)).detach()
    np.testing.assert_allclose(names["result"], expected, atol=1e-5)
