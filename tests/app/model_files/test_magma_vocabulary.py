"""finetuneanon's fork resizes only the embedding, so MAGMA's has fewer rows than its head."""

import fork_layouts
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import podtune
from podtune.device import choose_device
from podtune.generation.slots import Slots
from podtune.model_files.source import open_model
from podtune.programs.generation import GenerationProgram

EMBEDDED, PREDICTED = 50258, 50400
PROMPT = [*b"An image: ", EMBEDDED - 1]


@pytest.fixture(scope="module")
def reference():
    """Transformers' GPT-J, with the two sizes."""
    torch.manual_seed(0)
    model = fork_layouts.official_model()
    model.transformer.wte = torch.nn.Embedding(EMBEDDED, 32).half().float()
    model.lm_head = torch.nn.Linear(32, PREDICTED).half().float()
    return model.requires_grad_(False)


def save(reference, folder, vocab_size, layout=fork_layouts.one_file):
    tables = {k: v.half() for k, v in reference.state_dict().items() if len(v) >= EMBEDDED}
    layout(folder, {**fork_layouts.fork_tensors(), **tables})
    fork_layouts.write_config(folder, vocab_size=vocab_size)
    return str(folder)


@pytest.mark.parametrize(
    "vocab_size, layout", [(EMBEDDED, fork_layouts.one_file), (PREDICTED, fork_layouts.pieces)]
)
def test_logits_export_and_training(reference, tmp_path, vocab_size, layout):
    folder = save(reference, tmp_path / "magma", vocab_size, layout)
    expected = reference(torch.tensor([PROMPT])).logits[0, -1, :vocab_size]
    source, device = open_model(folder), choose_device("cpu", "float32")
    config = device.model_config(source.hf_config, 3)
    with GenerationProgram(config, device, slots=1, capacity=config.max_positions) as program:
        source.weights(config).load_into(program)
        assert_close(torch.tensor(Slots(program).prefill(0, PROMPT)), expected, rtol=0, atol=1e-4)

    def logits(folder):
        model = AutoModelForCausalLM.from_pretrained(folder).float()
        return model(torch.tensor([PROMPT])).logits[0, -1]

    assert_close(logits(podtune.convert(model=folder, output=tmp_path / "converted")), expected)
    (tmp_path / "data.txt").write_text("An image: a cat")
    flags = {"data": tmp_path / "data.txt", "steps": 2, "learning_rate": 0.01, "batch_size": 1}
    run = podtune.finetune(model=folder, output=tmp_path / "run", sequence_length=16, **flags)
    before, after = (podtune.evaluate(model=m, data=flags["data"]) for m in (folder, run.model))
    assert after.loss < before.loss
    assert logits(run.model).shape == expected.shape


def test_a_config_with_neither_size_is_refused(reference, read_model, tmp_path):
    with pytest.raises(podtune.InputError, match=r"shape \(50258, 32\).*implies \(50300, 32\)"):
        read_model(save(reference, tmp_path, 50300))
