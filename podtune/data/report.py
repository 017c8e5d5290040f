"""Describe a corpus to the user. Text from files is escaped, so it cannot steer the terminal."""

import json
from typing import Any, Iterable, Iterator, List

import numpy as np
from rich.text import Text

from podtune.console import counted, printable
from podtune.data.corpus import Corpus, Example
from podtune.data.tally import Event

_LONG_CHARACTERS = 600
_SHORT_CHARACTERS = 120
_SHOWN_FILES = 5
_SHOWN_TURNS = 8


def show_examples(corpus: Corpus, tokenizer: Any, long: bool) -> Text:
    """Show the first example as the model will see it, and if `long` the middle and last too."""
    count = corpus.records if corpus.is_paired else len(corpus)
    indices = sorted({0, count // 2, count - 1}) if long else [0]
    limit = _LONG_CHARACTERS if long else _SHORT_CHARACTERS

    def show(index: int) -> Text:
        if not corpus.is_paired:
            return _show(corpus[index], tokenizer, limit)
        rejected = _show(corpus[2 * index + 1], tokenizer, limit, "Avoids", "red").split()[1:]
        return Text("\n").join([_show(corpus[2 * index], tokenizer, limit), *rejected])

    return Text("\n\n").join(map(show, indices))


def describe(corpus: Corpus, long: bool, title: str = "Data") -> str:
    """Summarise the records, the tokens and what was skipped."""
    records = counted(corpus.records, "preference" if corpus.is_paired else "record")
    if len(corpus) > corpus.records and not corpus.is_paired:
        records += f" in {len(corpus):,} pieces"
    lines = [
        f"{title:<7}{records}: {counted(corpus.tokens, 'token')}, "
        f"{corpus.supervised_tokens:,} of them supervised"
    ]
    if corpus.tally.omissions():
        lines.append(f"{'':<7}skipped {corpus.tally.omissions()}")
    return printable("\n".join([*lines, *(_details(corpus) if long else ())]))


def concerns(corpus: Corpus, max_positions: int) -> List[str]:
    """Return warnings about what is allowed, but is probably not what the user wants."""
    room = f"to fit rows of {corpus.sequence_length:,} tokens. " + (
        f"--sequence_length can be up to {max_positions}."
        if corpus.sequence_length < max_positions
        else "That is the model's limit."
    )
    return [printable(warning) for warning in corpus.tally.warnings(room)]


def _details(corpus: Corpus) -> Iterator[str]:
    files = ", ".join(corpus.files[:_SHOWN_FILES])
    if len(corpus.files) > _SHOWN_FILES:
        files += f" and {len(corpus.files) - _SHOWN_FILES:,} more"
    yield f"Files  {files}{' (tokens from the cache)' if corpus.from_cache else ''}"
    least, median, high, most = np.percentile(corpus.lengths, [0, 50, 95, 100], method="higher")
    yield f"Length {least:,} to {most:,} tokens; median {median:,}; 95% have at most {high:,}"
    tally = corpus.tally
    prompts = counted(tally[Event.CUT_PROMPT] + tally[Event.CUT_SOURCE], "prompt")
    cuts = f"Cut    {prompts}, {counted(tally[Event.CUT_ANSWER], 'answer')}"
    if tally[Event.CHAT]:
        cuts += f", {counted(tally[Event.CUT_CHAT], 'chat')}"
    continued = tally[Event.CONTINUED_TEXT]
    yield f"{cuts}; {counted(continued, 'text')} continued in further rows" if continued else cuts


def _show(
    example: Example, tokenizer: Any, limit: int, verb: str = "Learns", colour: str = "green"
) -> Text:
    def decoded(ids: Iterable[int]) -> str:
        return str(tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False))

    def quoted(ids: Any, position: int) -> str:
        # SentencePiece drops a space at the start of what it decodes, so a token goes before.
        before = example.tokens[: position if example.source is None else 0][-1:]
        context, both = decoded(before), decoded([*before, *ids])
        text = both[len(context) :] if both.startswith(context) else decoded(ids)
        ends = [text] if len(text) <= limit else [text[: limit // 2], text[-limit // 2 :]]
        return " ... ".join(map(_quoted, ends))

    lines, shown = [], 0
    edges = np.flatnonzero(np.diff(example.mask, prepend=False, append=False))
    spans = edges.reshape(-1, 2)  # Those that are supervised.
    for start, end in spans[:_SHOWN_TURNS]:
        is_source = example.source is not None and not shown
        given = example.source if is_source else example.tokens[shown : start + 1]
        learnt = (quoted(example.labels[start:end], start + 1), f"bold {colour}")
        lines.append(Text.assemble("Given  ", quoted(given, shown), f"\n{verb} ", learnt))
        shown = end + 1
    if len(spans) > _SHOWN_TURNS:
        lines.append(Text(f"       and {counted(len(spans) - _SHOWN_TURNS, 'more answer')}"))
    return Text("\n").join(lines)


def _quoted(text: str) -> str:
    """Quote a text, escaping whatever is invisible or would steer a terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in json.dumps(text, ensure_ascii=False)
    )
