import pytest
import tiny_models
import torch
from peft_reference import load_base

import podtune
from podtune.errors import InputError


@pytest.fixture
def untouched(tmp_path):
    """Maps a family to the weights that a run starts from. Its model has none of its own."""
    (tmp_path / "data.csv").write_text("prompt,completion\nabc,cba\n")

    def start(family, options=None, **flags):
        tiny_models.build(family, **options or {}).config.save_pretrained(tmp_path / "shape")
        tiny_models.tokenizer().save_pretrained(tmp_path / "shape")
        paths = {"data": tmp_path / "data.csv", "output": tmp_path / "run", "scratch_dir": tmp_path}
        flags.update(steps=1, learning_rate=0, sequence_length=8, overwrite=True)
        run = podtune.finetune(model=tmp_path / "shape", from_scratch=True, **paths, **flags)
        return {name: t.clone() for name, t in load_base(run.model).state_dict().items()}

    return start


def test_the_weights_depend_on_the_seed_alone(untouched):
    first = untouched("gpt_neo", tp=1)
    torch.testing.assert_close(untouched("gpt_neo", tp=3), first, rtol=0, atol=0)
    other = untouched("gpt_neo", seed=1)
    assert not any(torch.equal(other[name], t) for name, t in first.items() if t.dim() == 2)


def test_word_vectors_reach_both_embeddings_but_not_an_untied_head(untouched, tmp_path, capsys):
    vector = torch.arange(32.0)
    numbers = " ".join(map(str, vector.tolist()))
    (tmp_path / "vectors.txt").write_text(f"7 {numbers}\nunknown {numbers}\n")
    options = {"tie_word_embeddings": False}
    weights = untouched("bart", options, tp=2, word_vectors=tmp_path / "vectors.txt")
    assert "1 of 257 tokens start from the 2 word vectors" in capsys.readouterr().err
    for side in ("encoder", "decoder"):
        table = weights[f"model.{side}.embed_tokens.weight"]
        assert torch.equal(table[ord("7")], vector) and not table[1].any()  # 1 is the padding.
        assert table[64:].std() == pytest.approx(257**-0.5, rel=0.05)
    assert weights["lm_head.weight"].abs().max() < 1


@pytest.mark.parametrize("content, message", [("a 1 2", "have 2 numbers.*32"), (None, "No such")])
def test_unusable_vectors_stop_even_a_dry_run(untouched, tmp_path, content, message):
    if content:
        (tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        untouched("gptj", word_vectors=tmp_path / "vectors.txt", dry_run=True)
