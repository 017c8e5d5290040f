import re

import pytest
import torch
import transformers

import podtune


def test_a_pytorch_that_transformers_rejects_is_named(monkeypatch):
    monkeypatch.setattr("transformers.is_torch_available", lambda: False)
    pair = f"Transformers {transformers.__version__} runs no model on PyTorch {torch.__version__}"
    with pytest.raises(podtune.InputError, match=f"^{re.escape(pair)}"):
        podtune.verify(model="tiny")
