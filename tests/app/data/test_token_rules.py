"""Prompts get the same ids in training as in generation, and exactly one start token."""

import made_tokenizers
import pytest
import tiny_models
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from made_tokenizers import KINDS
from test_examples import as_lists, pair, supervised
from tokenizers import Tokenizer, models

from podtune.data import long_texts, records, report
from podtune.data.tally import Event

PIECES = ["We walked to the", " har", "bour", " ", "\n", "\n\n", "the", "?", "12", "é", "🙂"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_keeps_its_ids_and_the_answer_spells_the_rest(prepared, kind):
    tokenizer = made_tokenizers.tokenizer(kind, "<s> $A")

    @settings(max_examples=6)
    @given(st.lists(st.tuples(TEXTS.filter(str.strip), TEXTS), min_size=30, max_size=30))
    @example([("We walked to the har", "bour"), ("the ", "harbour"), ("Peru?\n\n", "Lima")])
    def check(pairs):
        corpus = prepared([pair(*each) for each in pairs], 200, tokenizer)
        assert len(corpus) == len(pairs)
        for (prompt, completion), (tokens, _, mask, _) in zip(pairs, corpus):
            assert tokens[: mask.argmax() + 1].tolist() == tokenizer.encode(prompt)
            ours, whole = tokens.tolist(), tokenizer.encode(prompt + completion)
            assert tokenizer.backend_tokenizer.decode(ours) == tokenizer.backend_tokenizer.decode(
                whole
            )

    check()


def test_a_pair_that_splits_between_tokens_has_those_of_the_whole_text(prepared):
    tokenizer = made_tokenizers.tokenizer("prepend")
    ((tokens, _),) = as_lists(prepared([pair("We walked to the", " harbour")], 30, tokenizer))
    assert tokens == [*tokenizer.encode("We walked to the harbour"), 1]


@pytest.mark.parametrize("adds", ["$A", "<s> $A", "<s> $A </s>", "$A </s>"])
@pytest.mark.parametrize("opening", ["", "<s>"])
def test_there_is_one_start_token_if_the_tokenizer_or_the_text_has_one(prepared, adds, opening):
    tokenizer = made_tokenizers.tokenizer(adds=adds)
    data = [pair(f"{opening}We walked", " to the"), {"text": f"{opening}We walked to the"}]
    start = [0] if opening or "<s>" in adds else []
    whole = [*start, *tokenizer.encode("We walked to the", add_special_tokens=False), 1]
    (tokens, _), (text, labels) = as_lists(prepared(data, 30, tokenizer))
    assert tokens == text == whole
    assert labels == [*whole[1:], -1]


@pytest.mark.parametrize("length", [2, 3, 7, 64])
@pytest.mark.parametrize("append_eos", [True, False])
def test_every_row_of_a_long_text_starts_with_one(
    prepared, tmp_path, monkeypatch, length, append_eos
):
    monkeypatch.setattr(records, "_PART_CHARACTERS", 301)
    monkeypatch.setattr(long_texts, "_PART_CHARACTERS", 100)
    tokenizer, text = made_tokenizers.tokenizer(adds="<s> $A"), made_tokenizers.PROSE.read_text()
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.txt").write_text("a")
    corpus = prepared(tmp_path, length, tokenizer, append_eos=append_eos)
    wholes = [tokenizer.encode(each) + [1] * append_eos for each in (text, "a")]
    assert supervised(corpus) == wholes[0][1:] + wholes[1][1:]
    for tokens, labels in as_lists(corpus):
        assert (tokens[0], tokens.count(0)) == (0, 1) and len(tokens) <= length
        assert all(label in (-1, token) for label, token in zip(labels, tokens[1:]))


def test_a_cut_prompt_keeps_its_start_token(prepared):
    tokenizer = made_tokenizers.tokenizer(adds="<s> $A")
    prompt, answer = tokenizer.encode("one two three four"), tokenizer.encode(" the")[1:]
    corpus = prepared([pair("one two three four", " the"), pair("", " the")], 5, tokenizer)
    assert [tokens for tokens, _ in as_lists(corpus)] == [
        [0, *prompt[-2:], *answer, 1],
        [0, *answer, 1],
    ]
    assert supervised(corpus) == [*answer, 1] * 2


@pytest.mark.parametrize("family", ["gptj", "bart"])
def test_a_huge_pair_is_cut_as_any_other_but_mostly_never_tokenised(prepared, family):
    tokenizer = made_tokenizers.tokenizer(adds="<s> $A </s>")
    config = tiny_models.build(family, vocab_size=len(tokenizer)).config.to_dict()
    prose = made_tokenizers.PROSE.read_text()
    huge, short = (
        prepared([pair(prose * n, " the"), pair("a", prose * n)], 32, tokenizer, config)
        for n in (40, 1)
    )
    assert huge.digest == short.digest
    assert {e: n.times for e, n in huge.tally.notes.items()} == {
        e: n.times for e, n in short.tally.notes.items()
    }


def test_text_of_few_tokens_is_clipped_too():
    assert len(long_texts.clip(" " * 4_000_000, 512, lambda text: [])) < 600_000


@pytest.mark.slow
def test_characters_that_t5_lacks_are_counted_and_no_start_token_is_assumed(prepared, downloaded):
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded("google/flan-t5-small"))
    config = {"vocab_size": 32128, "decoder_start_token_id": 0}
    config = {**tiny_models.build("bart").config.to_dict(), **config}
    data = [pair("a <unk>", "b"), pair("To JSON: one", '{"n": 1}'), pair("1 < 2", "yes")]
    corpus = prepared(data, 32, tokenizer, config)
    assert corpus[1].source.tolist() == tokenizer.encode("To JSON: one")
    assert corpus[1].labels.tolist() == tokenizer.encode('{"n": 1}')
    (warning,) = report.concerns(corpus, 32)
    assert "of 2 records" in warning and "line 2), where '{' becomes <unk>" in warning


def test_a_decoder_counts_unknown_characters_too(prepared):
    backend = Tokenizer(models.BPE({"a": 0, "<unk>": 1, "</s>": 2}, [], unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>"
    )
    corpus = prepared([pair("a", "a"), pair("a", "aq"), {"text": "za"}], 8, tokenizer)
    times, place, detail = corpus.tally.notes[Event.UNKNOWN_TEXT]
    assert (times, place.number, detail) == (2, 2, "'q' becomes <unk>")
