"""Text as it is streamed: whole characters, and nothing of a stop string."""

import pytest
import transformers
from generation_rules import BYTES, rules
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from podtune.generation.text import Token


def tokens_of(ids, prompt=b"\xc3\xa9", **options):
    ours = rules(prompt, max_new_tokens=len(ids), **options)
    draft = ours.initial
    for token in ids:
        draft = ours.extend(draft, Token(token, 0.0, "", None))
        if draft.is_finished:
            break
    return draft.tokens


def pieces(ids, **options):
    return [token.text for token in tokens_of(ids, **options) if token.text]


def tokenizer_of(chunks):
    """A byte-level tokenizer with a token for each run of bytes, and the ids of those runs."""
    spelt = ["".join(BYTES.convert_ids_to_tokens(list(chunk))) for chunk in chunks]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(["p", *spelt]))}
    backend = Tokenizer(models.WordLevel(vocabulary))
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return tokenizer, [vocabulary[word] for word in spelt]


def shown(text, stops, is_over):
    """By brute force: the text that may be shown, and whether a stop string has come."""
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return text[: end - max(lengths)], True
    openings = [stop[:n] for stop in stops for n in range(len(stop))]
    doubtful = max(len(opening) for opening in openings if text.endswith(opening))
    return text if is_over else text[: len(text) - doubtful], False


ALPHABET = "aab\né🙂"


@settings(max_examples=300)
@given(
    st.text(ALPHABET, min_size=1, max_size=20),
    st.lists(st.text(ALPHABET, min_size=1, max_size=4), min_size=1, max_size=3),
    st.sets(st.integers(1, 40)),
)
@example("a\né", ["\n"], {3})  # One token holds the stop string and half a character.
@example("aaab", ["aab"], {1, 2, 3})
@example("éab\n", ["ab\n", "b"], set())
def test_stop_strings_work_wherever_tokens_divide_the_text(text, stops, cuts):
    content = text.encode()
    ends = [*sorted(cut for cut in cuts if cut < len(content)), len(content)]
    tokenizer, ids = tokenizer_of([content[a:b] for a, b in zip([0, *ends], ends)])
    so_far = ""
    for token, end in zip(tokens_of(ids, [0], tokenizer=tokenizer, stop=stops), ends):
        so_far += token.text
        is_over = end == len(content)
        expected, stopped = shown(content[:end].decode(errors="ignore"), stops, is_over)
        assert so_far == expected
        assert token.finish_reason == ("stop" if stopped else "length" if is_over else None)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_each_character_comes_as_soon_as_it_is_whole(text):
    assert pieces(text.encode()) == list(text)


@settings(max_examples=100)
@given(st.lists(st.binary(min_size=1, max_size=3) | st.sampled_from([b"\xe8", b"\xaa", b"\x9e"])))
def test_any_bytes_give_the_text_that_decoding_them_at_once_gives(chunks):
    tokenizer, ids = tokenizer_of(chunks)
    text = "".join(pieces(ids, prompt=[0], tokenizer=tokenizer))
    assert text == b"".join(chunks).decode(errors="replace")


def test_the_closing_token_is_not_shown_but_releases_what_was_withheld():
    tokens = tokens_of(b"ab\nc", eos=[ord("\n")], stop=["bc"])
    assert [token[2:4] for token in tokens] == [("a", None), ("", None), ("b", "eos")]


@pytest.mark.parametrize(
    "stop, text, reason", [(BYTES.eos_token, "a", "stop"), ("x", "ab", "length")]
)
def test_a_special_token_spells_nothing_but_can_be_a_stop_string(stop, text, reason):
    tokens = tokens_of([97, BYTES.eos_token_id, 98], stop=[stop])
    assert ("".join(token.text for token in tokens), tokens[-1].finish_reason) == (text, reason)


def test_the_prompt_is_no_part_of_a_stop_string():
    assert pieces(b"bc", prompt=b"a", stop=["ab"]) == ["b", "c"]


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "▁.": 2}))
    backend.decoder = decoders.Metaspace()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=True
    )
    assert pieces([1, 0, 2], prompt=[0], tokenizer=words) == [" two", " one", " ."]
