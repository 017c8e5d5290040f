"""The benchmarks' verdicts, and that each peer is given the same model."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import decoding, report
from benchmarks.harness import Measurement
from benchmarks.models import made_once, random_neox
from benchmarks.peers import ctranslate2, llama_cpp, transformers
from benchmarks.rows import OURS, Row, Target, close_losses, ready


def test_a_row_says_which_targets_held():
    found = {
        "slow": Measurement([4.0, 9.0, 6.0], 2.0, 3.0, 3.0),
        "wrong": Measurement([2.0, 3.0, 2.0], 1.0, 3.5, 3.5),
        OURS: Measurement([2.0, 3.0, 4.0], 1.8, 3.0, 3.0),
    }
    row = Row(
        "Work",
        dict.fromkeys(found, ready(None, cost=6e9)),
        [Target("slow", 1.6, memory=0.85), Target("wrong", 1.3), Target("absent", 1)],
        lambda found: close_losses({name: [m.last_result] for name, m in found.items()}, 0.01),
        rounds=3,
        tokens=12,
        limit=lambda: (4e9, "B/s"),
    )
    slow, wrong, ours, absent = report.lines_of(report.record_of(row, found, {"absent": "missing"}))
    assert "| 2.00 (1.50 to 3.00) | 1.6: held; memory 0.85: missed at 0.90 | yes" in slow
    assert "| 1.3: missed | NO: loss 3.5000 |" in wrong
    assert "| 3.00 (2.00 to 4.00) | 4.0 | 1.80 | 50% of 4 GB/s |" in ours
    assert "| absent | missing |" in absent


def test_an_interrupted_conversion_is_not_reused(tmp_path):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made_once(tmp_path, "model", fail)
    made_once(tmp_path, "model", lambda path: path.write_text("whole"))
    made_once(tmp_path, "model", fail)
    assert (tmp_path / "model").read_text() == "whole"


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """With weights large enough that attention and positions decide the tokens."""
    model = random_neox(tmp_path_factory.mktemp("models"), 2, 128, 512)
    file, draw = f"{model}/model.safetensors", torch.Generator().manual_seed(0)
    weights = {
        name: (tensor + 0.15 * torch.randn(tensor.shape, generator=draw)).bfloat16()
        for name, tensor in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})
    options = {"device": "cpu", "threads": 1, "precision": "float32", "new_tokens": 16}
    request = decoding.request_for(model, "Once upon", **options)
    return request, transformers.decoder(request, compiled=False)()


def test_float32_ranks_its_own_tokens_first_and_others_lower(asked):
    request, expected = asked
    own, wrong = transformers.ranks(request, [decoding.ours(request, 1)(), expected[::-1]])
    assert own == [1] * 16
    assert max(wrong) > 250


@pytest.mark.parametrize("peer", [ctranslate2, llama_cpp])
def test_a_converted_model_gives_the_tokens_of_transformers(asked, peer, tmp_path):
    pytest.importorskip(peer.__name__.rpartition(".")[2], reason="It is in the bench extra.")
    request, expected = asked
    generate = peer.prepare(request, tmp_path)()
    assert len(set(expected)) > 8
    assert generate() == expected


@pytest.mark.parametrize("work", [{}, {"sequences": 3}, {"keeps_prompt": True}])
@pytest.mark.parametrize("program", [OURS, "llama_cpp"])
def test_every_call_continues_its_own_prompt(asked, program, work, tmp_path):
    request = asked[0]._replace(prompt_ids=(asked[0].prompt_ids * 2)[:17], **work)
    if program != OURS:
        pytest.importorskip(program, reason="It is in the bench extra.")
    is_ours = program == OURS
    generate = decoding.ours(request, 1) if is_ours else llama_cpp.prepare(request, tmp_path)()
    first, second = (prompts[0] for prompts in itertools.islice(request.calls(), 2))
    assert (first == second) == request.keeps_prompt
    for prompt in (first, second):
        assert transformers.ranks(request._replace(prompt_ids=prompt), [generate()]) == [[1] * 16]
