import tiny_models
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from podtune.generation.continuation import Continuation
from podtune.generation.sampling import Token

BYTES = tiny_models.tokenizer()


def pieces(ids, prompt=b"\xc3\xa9", tokenizer=BYTES):
    tokens = (Token(token, 0.0, None) for token in ids)
    return list(Continuation("", prompt, tokens, tokenizer).pieces())


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_each_character_comes_as_soon_as_it_is_whole(text):
    assert pieces(text.encode()) == list(text)


@given(st.binary())
def test_any_bytes_give_the_text_that_decoding_them_at_once_gives(content):
    assert "".join(pieces(content)) == content.decode(errors="replace")


def test_the_closing_token_is_counted_but_not_shown():
    tokens = [Token(ord("a"), -1.0, None), Token(ord("\n"), -2.0, "eos")]
    result = Continuation("x", [ord("x")], iter(tokens), BYTES).result()
    assert (result.text, result.token_ids, result.logprobs) == ("a", [97, 10], [-1.0, -2.0])


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "▁.": 2}))
    backend.decoder = decoders.Metaspace()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=True
    )
    assert pieces([1, 0, 2], [0], words) == [" two", " one", " ."]
