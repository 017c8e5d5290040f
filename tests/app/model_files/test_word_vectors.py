import gzip
import struct

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from podtune.errors import InputError
from podtune.model_files.source import open_model
from podtune.model_files.word_vectors import read_word_vectors

LINES = ["a 0.5 -1 2e-1", "é 1 2 3", "7 4 5 6", "word 7 8 9"]
PLAIN = "\n".join(LINES) + "\n"


@pytest.fixture(scope="module")
def tiny():
    return open_model("tiny")


@pytest.fixture
def read(tiny, tmp_path):
    def read(content, source=tiny, padding_id=None):
        path = tmp_path / "vectors.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        vectors = read_word_vectors(str(path), 3, source, padding_id)
        return dict(zip(vectors.ids.tolist(), vectors.rows.double().round(decimals=5).tolist()))

    return read


def test_a_guessed_encoding_is_reported_and_can_be_overruled(tiny, tmp_path, capsys):
    path = tmp_path / "vectors.txt"
    path.write_bytes(PLAIN.encode("cp1252"))
    read_word_vectors(str(path), 3, tiny, encoding="cp1252")
    assert capsys.readouterr().err == ""
    read_word_vectors(str(path), 3, tiny)
    assert "Guessed the encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "4 3\n" + PLAIN,
        "4 3\n" + PLAIN.replace("\n", " \n"),
        "\n" + PLAIN.replace(" ", "\t").replace("\n", "\r\n\r\n"),
        PLAIN.rstrip(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        gzip.compress(PLAIN.encode(), mtime=0),
        PLAIN + ". . . 1 1 1\nno\xa0break 1 1 1\n\u2028 1 1 1\na 9 9 9\n",
    ],
)
def test_ways_of_saving_give_the_same_vectors(read, content):
    # The byte 0xE9 is spelt é in the vocabulary, but is not that letter.
    assert read(content) == {ord("a"): [0.5, -1, 0.2], ord("A"): [0.5, -1, 0.2], 55: [4, 5, 6]}


def test_each_token_takes_its_best_spelling(read, tmp_path):
    pieces = ["<pad>", "</s>", "Ġcat", "cat", "ĠCat", "ĠDog", "Ġdog", "ĠcafÃ©", "Ġbird"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(tmp_path / "words")
    words = ["<pad>", "</s>", "cat", "dog", "Dog", "café", "Ġcat"]
    content = "".join(f"{word} {n} 0 0\n" for n, word in enumerate(words))
    found = read(content, open_model("tiny", tokenizer=str(tmp_path / "words")), padding_id=0)
    assert {pieces[token]: words[int(row[0])] for token, row in found.items()} == {
        "</s>": "</s>",
        "Ġcat": "Ġcat",
        "cat": "cat",
        "ĠCat": "cat",
        "ĠDog": "Dog",
        "Ġdog": "dog",
        "ĠcafÃ©": "café",
    }


@pytest.mark.parametrize(
    "content, message",
    [
        ("a 1 2\n", "line 1: the vectors have 2 numbers, but the model's embeddings have 3"),
        ("a 1 2 3 4\n", "line 1: the vectors have 4 numbers"),
        ("9 300\n" + PLAIN, "line 1: the vectors have 300 numbers"),
        (PLAIN + "\nb 1 2", "line 6: b is followed by 2 values, not 3"),
        (PLAIN + "b 1 2 3 4\n", "line 5: b is followed by 4 values, not 3"),
        (PLAIN + "b 1 0,5 3\n", "line 5: value 2 of 3 is 0,5"),
        (PLAIN + "b 1 2 nan\n", "line 5: value 3 of 3 is nan"),
        (PLAIN + "b 1e39 2 3\n", "line 5: value 1 of 3 is 1e39"),
        ("a,1,2,3\n", "line 1: a,1,2,3 is followed by 0 values"),
        ("", "holds no word vectors"),
        ("word 1 2 3\n", "No token .* the 1 word of"),
        (b"1 3\nword " + struct.pack("3f", 0.1, 0.2, 1), "binary file"),
    ],
)
def test_a_malformed_file_names_the_line_and_the_numbers(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_file_cut_after_a_whole_line_works_with_a_warning(read, capsys):
    assert read("2000 3\n" + PLAIN) == read(PLAIN)
    assert "promises 2,000 words, but it has 4" in capsys.readouterr().err


def test_only_the_matched_rows_change(tiny, tmp_path):
    (tmp_path / "vectors.txt").write_text("7 4 5 6\n")
    table = read_word_vectors(str(tmp_path / "vectors.txt"), 3, tiny).written_into(
        torch.ones(257, 3)
    )
    assert table[55].tolist() == [4, 5, 6] and table.sum() == 256 * 3 + 15
