import io

import tiny_models
from rich.console import Console

from podtune import progress
from podtune.data import corpus as corpus_module
from podtune.data.report import concerns, describe, show_examples

BYTES = tiny_models.tokenizer()


def test_the_supervised_part_is_marked_in_words_and_in_colour(prepared):
    corpus = prepared([{"prompt": f"Q{n}: ", "completion": "a\nb"} for n in range(5)])
    long, short = (show_examples(corpus, BYTES, long) for long in (True, False))
    examples = [f'Given  "Q{n}: "\nLearns "a\\nb<|endoftext|>"' for n in (0, 2, 4)]
    assert (long.plain, short.plain) == ("\n\n".join(examples), examples[0])
    assert [short.plain[span.start : span.end] for span in short.spans if span.style] == [
        '"a\\nb<|endoftext|>"'
    ]


def test_no_text_of_a_file_reaches_the_terminal_as_a_command(prepared, tmp_path):
    path = tmp_path / "\x1b[2J.csv"
    path.write_bytes("prompt,completion\n[red]\x1b[2J\x9b\u202e:smile:,\n".encode())
    corpus = prepared(path, 64)
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=500)
    console.print(show_examples(corpus, BYTES, long=True))
    shown = console.file.getvalue() + describe(corpus, long=True) + concerns(corpus, 64)[0]
    assert '"[red]\\u001b[2J\\x9b\\u202e:smile:"' in shown
    assert shown.replace("\n", "").isprintable()


def test_counts_lengths_and_cuts_are_told(prepared, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        "prompt,completion,text\nab,c,\n,,\nlong prompt,d,\ne,long answer,\n,,three pieces of text"
    )
    corpus = prepared(path, 8)
    assert describe(corpus, long=True).split("\n") == [
        "Data   4 records in 6 pieces: 41 tokens, 31 of them supervised",
        "       skipped 1 empty row",
        f"Files  {path}",
        "Length 4 to 8 tokens; median 8; 95% have at most 8",
        "Cut    1 prompt, 1 answer; 1 text continued in further rows",
    ]
    assert describe(corpus, long=True).startswith(describe(corpus, long=False))
    room = "to fit rows of 8 tokens. --sequence_length can be up to 128."
    assert concerns(corpus, 128) == [
        f"The start of 1 prompt was cut ({path}, line 4) {room}",
        f"The end of 1 answer was cut ({path}, line 5) {room}",
    ]


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(prepared, monkeypatch):
    monkeypatch.setattr(corpus_module, "_SECONDS_BETWEEN_LINES", -1)
    shown = {}
    for is_terminal in (True, False):
        console = Console(file=io.StringIO(), force_terminal=is_terminal, _environ={})
        monkeypatch.setattr(progress, "stderr", console)
        prepared([{"text": f"On a terminal: {is_terminal}"}])
        shown[is_terminal] = console.file.getvalue()
    assert shown[False] == "Tokenising  100%\n"
    assert "━" in shown[True]


def test_a_line_break_that_a_shell_left_spelt_out_is_pointed_to(prepared):
    (concern,) = concerns(prepared([{"q": "a", "completion": "b"}], prompt_format="{q}\\n"), 128)
    assert concern.startswith("--prompt_format holds a backslash and an n")
