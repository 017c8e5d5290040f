import pytest
import tiny_models
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import EOS

from podtune.data.examples import tokenise
from podtune.data.records import Record

BYTES = tiny_models.tokenizer()


def prepare(*records, length=16, eos=EOS):
    return tokenise(records, BYTES, sequence_length=length, bos=EOS, eos=eos)


def as_lists(corpus):
    return [(tokens.tolist(), labels.tolist()) for tokens, labels in corpus.examples]


def supervised(corpus):
    return [label for _, labels in as_lists(corpus) for label in labels if label != -1]


def test_only_the_completion_and_its_end_are_supervised():
    assert as_lists(prepare(Record("abc", "de"))) == [([*b"abcde", EOS], [-1, -1, *b"de", EOS, -1])]


def test_text_is_supervised_after_its_first_token():
    assert as_lists(prepare(Record(None, "abc"), eos=None)) == [([*b"abc"], [*b"bc", -1])]


def test_the_boundary_is_counted_in_characters_not_bytes():
    assert supervised(prepare(Record("é🙂", "ü"))) == [*"ü".encode(), EOS]


def test_a_literal_end_of_text_is_that_token():
    assert supervised(prepare(Record("a", "b<|endoftext|>c"))) == [*b"b", EOS, *b"c", EOS]


def test_an_empty_completion_teaches_stopping():
    assert as_lists(prepare(Record("ab", ""))) == [([*b"ab", EOS], [-1, EOS, -1])]


def test_an_answer_without_a_prompt_is_learnt_from_its_first_token():
    assert as_lists(prepare(Record("", "ab"))) == [([EOS, *b"ab", EOS], [*b"ab", EOS, -1])]


def test_records_with_nothing_to_learn_are_counted():
    corpus = prepare(Record(None, ""), Record(None, "a"), Record("ab", ""), eos=None)
    assert (corpus.examples, corpus.nothing_to_learn) == ([], 3)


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
def test_an_overlong_pair_loses_its_start_before_its_end(length, tokens, learnt, cuts):
    corpus = prepare(Record("abcd", "XYZ"), length=length)
    assert as_lists(corpus)[0][0] == tokens
    assert supervised(corpus) == learnt
    assert (corpus.cut_prompts, corpus.cut_answers) == cuts


@given(st.text(min_size=1, max_size=60), st.integers(2, 12))
def test_long_text_continues_without_losing_a_token(text, length):
    corpus = prepare(Record(None, text), length=length)
    whole = [*text.encode(), EOS]
    pieces = as_lists(corpus)
    pairs = [pair for piece in pieces for pair in zip(*piece) if pair[1] != -1]
    assert pairs == list(zip(whole, whole[1:]))
    assert all(len(tokens) <= length for tokens, _ in pieces)
    assert corpus.continued_texts == (len(pieces) > 1)


def test_many_records_keep_their_order():
    corpus = prepare(*(Record("n", str(n)) for n in range(2500)), eos=None)
    assert bytes(supervised(corpus)).decode() == "".join(map(str, range(2500)))


@pytest.mark.parametrize(
    ("prompt", "completion", "learnt", "split"),
    [
        ("Colour: ", "red", " red", 1),
        ("Colour:", " red", " red", 0),
        ("foot", "ball", "football", 1),
        ("I like foot", "ball", " football", 1),
        ("Colour:\n", "red", "red", 0),
        ("Colour:", " ", " ", 0),
        ("Smile 🙂", "🙂", "🙂", 0),
    ],
)
def test_a_token_is_supervised_when_it_holds_any_of_the_completion(
    real_model, prompt, completion, learnt, split
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    eos = tokenizer.eos_token_id
    corpus = tokenise([Record(prompt, completion)], tokenizer, sequence_length=16, bos=eos, eos=eos)
    assert tokenizer.decode(supervised(corpus)) == learnt + "<|endoftext|>"
    assert corpus.split_tokens == split
