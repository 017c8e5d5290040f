"""From records to tokens: which are supervised, and how they are cut."""

import hashlib

import numpy as np
import pytest
import tiny_models
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import EOS
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from podtune.data import long_texts, pieces, records
from podtune.data.tally import Event
from podtune.errors import InputError

WORDS = ["the", " the", " cat's", "  ", "\n", "\n\n", "!", "...", " 12", "é", "🙂", "<|endoftext|>"]


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def as_lists(corpus):
    return [(e.tokens.tolist(), np.where(e.mask, e.labels, -1).tolist()) for e in corpus]


def supervised(corpus):
    return [label for _, labels in as_lists(corpus) for label in labels if label != -1]


def trained(pre_tokenizer, normalizer=None, post_processor=None):
    """A tokenizer with merges, which a cut in the wrong place would undo."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    if normalizer:
        backend.normalizer = normalizer
    if post_processor:
        backend.post_processor = post_processor
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False)
    backend.train_from_iterator([a + b for a in WORDS for b in WORDS], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def test_only_the_completion_and_its_end_are_supervised(prepared):
    corpus = prepared([pair("abc", "de")])
    assert as_lists(corpus) == [([*b"abcde", EOS], [-1, -1, *b"de", EOS, -1])]
    assert (corpus.records, corpus.tokens, corpus.supervised_tokens) == (1, 6, 3)


def test_text_is_supervised_after_its_first_token(prepared):
    assert as_lists(prepared([{"text": "abc"}], append_eos=False)) == [([*b"abc"], [*b"bc", -1])]


def test_the_boundary_is_counted_in_characters_not_bytes(prepared):
    assert supervised(prepared([pair("é🙂", "ü")])) == [*"ü".encode(), EOS]


def test_a_literal_end_of_text_is_that_token(prepared):
    assert supervised(prepared([pair("a", "b<|endoftext|>c")])) == [*b"b", EOS, *b"c", EOS]


def test_an_empty_completion_teaches_stopping(prepared):
    assert as_lists(prepared([pair("ab", "")])) == [([*b"ab", EOS], [-1, EOS, -1])]


def test_an_answer_without_a_prompt_is_learnt_from_its_first_token(prepared):
    assert as_lists(prepared([pair("", "ab")])) == [([EOS, *b"ab", EOS], [*b"ab", EOS, -1])]


def test_records_with_nothing_to_learn_are_counted(prepared):
    useless = [{"text": "a"}, pair("ab", "")]
    corpus = prepared([*useless, {"text": "ab"}], append_eos=False)
    assert (corpus.records, corpus.tally[Event.NOTHING_TO_LEARN]) == (1, 2)
    with pytest.raises(InputError, match=r"nothing to learn from\. Skipped 2 records"):
        prepared(useless, append_eos=False)


def test_a_token_that_the_model_cannot_embed_is_refused(prepared):
    hf_config = tiny_models.build("gptj", vocab_size=256).config.to_dict()
    with pytest.raises(InputError, match=r"line 2: '<\|endoftext\|>' is token 256"):
        prepared(
            [{"text": "ab"}, {"text": "a<|endoftext|>"}], hf_config=hf_config, append_eos=False
        )


@pytest.mark.parametrize("family", ["bart", "gptj"])
def test_a_mask_token_that_has_no_embedding_row_is_refused(prepared, family):
    tokenizer, size = tiny_models.tokenizer(), len(tiny_models.tokenizer())
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    hf_config = tiny_models.build(family, vocab_size=size).config.to_dict()
    assert len(prepared([pair("a", "b")], tokenizer=tokenizer, hf_config=hf_config)) == 1
    for record in (pair("a<mask>", "b"), pair("a", "<mask>")):
        with pytest.raises(InputError, match=f"line 1: '<mask>' is token {size}"):
            prepared([record], tokenizer=tokenizer, hf_config=hf_config)


@pytest.mark.parametrize(
    ("length", "tokens", "learnt", "cuts"),
    [
        (8, [*b"abcdXYZ", EOS], [*b"XYZ", EOS], (0, 0)),
        (7, [*b"bcdXYZ", EOS], [*b"XYZ", EOS], (1, 0)),
        (5, [*b"dXYZ", EOS], [*b"XYZ", EOS], (1, 0)),
        (4, [*b"dXYZ"], [*b"XYZ"], (1, 1)),
        (2, [*b"dX"], [*b"X"], (1, 1)),
    ],
)
def test_an_overlong_pair_loses_its_start_before_its_end(prepared, length, tokens, learnt, cuts):
    corpus = prepared([pair("abcd", "XYZ")], length)
    assert as_lists(corpus)[0][0] == tokens
    assert supervised(corpus) == learnt
    assert (corpus.tally[Event.CUT_PROMPT], corpus.tally[Event.CUT_ANSWER]) == cuts


@given(st.lists(st.text(min_size=1, max_size=60), min_size=1, max_size=3), st.integers(2, 12))
def test_long_text_continues_without_losing_a_token(prepared, texts, length):
    corpus = prepared([{"text": text} for text in texts], length)
    wholes = [[*text.encode(), EOS] for text in texts]
    pairs = [pair for piece in as_lists(corpus) for pair in zip(*piece) if pair[1] != -1]
    assert pairs == [pair for whole in wholes for pair in zip(whole, whole[1:])]
    assert (corpus.records, corpus.supervised_tokens) == (len(texts), len(pairs))
    assert corpus.lengths.max() <= length
    assert corpus.tally[Event.CONTINUED_TEXT] == sum(len(whole) > length + 1 for whole in wholes)


@pytest.mark.parametrize(
    "parts",
    [
        [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [pre_tokenizers.ByteLevel(add_prefix_space=True)],
        [pre_tokenizers.Metaspace(), normalizers.NFKC()],
    ],
)
def test_a_file_read_in_parts_has_the_tokens_of_the_whole(prepared, tmp_path, monkeypatch, parts):
    monkeypatch.setattr(records, "_PART_CHARACTERS", 701)
    monkeypatch.setattr(long_texts, "_PART_CHARACTERS", 100)
    monkeypatch.setattr(pieces, "_PORTION_CHARACTERS", 1000)
    tokenizer, text = trained(*parts), "".join(np.random.RandomState(0).choice(WORDS, 5000))
    (tmp_path / "a.txt").write_bytes(text.encode())
    corpus = prepared(tmp_path / "a.txt", 37, tokenizer, append_eos=False)
    assert supervised(corpus) == tokenizer(text)["input_ids"][1:]
    assert corpus.records == 1


def test_text_with_no_place_to_cut_is_cut_all_the_same(monkeypatch):
    monkeypatch.setattr(long_texts, "_LONGEST_PART", 20_000)
    parts = list(long_texts.split_long_texts([records.Record(None, "a" * 50_000)], list))
    assert [(len(p.completion), p.continues) for p in parts] == [(20_000, 1)] * 2 + [(10_000, 0)]


def test_many_records_keep_their_order(prepared):
    corpus = prepared([pair("n", str(n)) for n in range(9000)], append_eos=False)
    assert bytes(supervised(corpus)).decode() == "".join(map(str, range(9000)))


def test_the_digest_is_the_one_that_checkpoints_hold(prepared):
    corpus = prepared([pair("abc", "de"), {"text": "a text of three rows"}, pair("", "x" * 9)], 8)
    digest = hashlib.sha256()
    for tokens, labels in as_lists(corpus):
        digest.update(np.array([len(tokens), *tokens, *labels], "<i4").tobytes())
    assert corpus.digest == digest.hexdigest()


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(*[st.lists(st.sampled_from(WORDS), min_size=1).map("".join)] * 2), min_size=1
    )
)
def test_the_boundary_holds_where_a_tokenizer_trims_offsets(prepared, pairs):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = trained(byte_level, post_processor=processors.ByteLevel(trim_offsets=True))
    spell = decoders.ByteLevel().decode
    corpus = prepared([pair(*each) for each in pairs], 1000, tokenizer, append_eos=False)
    for (_, completion), example in zip(pairs, corpus):
        learnt = tokenizer.convert_ids_to_tokens(example.labels[example.mask].tolist())
        assert spell(learnt).endswith(completion)
        assert not spell(learnt[1:]).endswith(completion)


@pytest.mark.parametrize(
    ("prompt", "completion", "learnt", "split"),
    [
        ("Colour: ", "red", "red", 1),
        ("Colour:", " red", " red", 0),
        ("foot", "ball", "ball", 1),
        ("I like foot", "ball", "ball", 1),
        ("Colour:\n", "red", "red", 0),
        ("Capital of Peru?\n\n", "Lima", "Lima", 0),
        ("Colour:\n", "\n", "\n", 1),
        ("Colour:", " ", " ", 0),
        ("Smile 🙂", "🙂", "🙂", 0),
    ],
)
def test_a_prompt_has_its_own_ids_and_only_the_completion_is_supervised(
    prepared, gpt2_tokenizer, prompt, completion, learnt, split
):
    corpus = prepared([pair(prompt, completion)], tokenizer=gpt2_tokenizer)
    assert gpt2_tokenizer.decode(supervised(corpus)) == learnt + "<|endoftext|>"
    given = corpus[0].tokens[: corpus[0].mask.argmax() + 1]
    assert given.tolist() == gpt2_tokenizer.encode(prompt)
    assert corpus.tally[Event.SPLIT_TOKEN] == split


@pytest.fixture(scope="module")
def gpt2_tokenizer(real_model):
    return transformers.AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def for_bart():
    """Its tokenizer puts token 2 before a text, and the end-of-text token after it."""
    tokenizer = tiny_models.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", EOS)]
    )
    hf_config = tiny_models.build("bart", decoder_start_token_id=3).config.to_dict()
    return {"tokenizer": tokenizer, "hf_config": hf_config}


@pytest.mark.parametrize(("length", "cuts"), [(9, (0, 0)), (6, (1, 0)), (5, (1, 1))])
def test_an_encoder_decoder_gets_what_transformers_would(prepared, for_bart, length, cuts):
    corpus, tokenizer = (
        prepared([pair("source", "goal")], length, **for_bart),
        for_bart["tokenizer"],
    )
    ((tokens, labels, mask, source),) = corpus
    assert mask.all()
    assert source.tolist() == tokenizer("source", truncation=True, max_length=length).input_ids
    assert labels.tolist() == tokenizer(text_target="goal").input_ids[:length]
    assert tokens.tolist() == [3, *labels[:-1]]
    assert (corpus.tally[Event.CUT_SOURCE], corpus.tally[Event.CUT_ANSWER]) == cuts
    assert (corpus.tokens, corpus.supervised_tokens) == (len(source) + len(labels), len(labels))


def test_an_encoder_decoder_follows_append_eos_and_needs_pairs(prepared, for_bart):
    assert supervised(prepared([pair("a", "b")], append_eos=False, **for_bart)) == [2, *b"b"]
    assert supervised(prepared([pair("a", "b")], hf_config=for_bart["hf_config"])) == [*b"b", EOS]
    assert (
        prepared([pair("a", "b")], **for_bart).digest
        != prepared([pair("c", "b")], **for_bart).digest
    )
    with pytest.raises(InputError, match="line 1: an encoder-decoder needs a source and a target"):
        prepared([{"text": "ab"}], **for_bart)


def test_the_mnli_preset_teaches_the_label_and_skips_rows_without_one(prepared):
    rows = [
        {"annotator_labels": [label], "gold_label": label, "sentence1": "P.", "sentence2": "H."}
        for label in ("neutral", "-", "entailment")
    ]
    corpus = prepared(rows, 128, config="mnli")
    assert (
        bytes(corpus[0].tokens[:-1].tolist()) == b"mnli hypothesis: H. premise: P. target: neutral"
    )
    assert supervised(corpus) == [*b" neutral", EOS, *b" entailment", EOS]
    assert (corpus.records, corpus.tally[Event.SKIPPED_ROW]) == (2, 1)
