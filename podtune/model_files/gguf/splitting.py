"""Match how a tokenizer normalises and splits text with one of llama.cpp's built-in rules."""

import json
from typing import Any, Dict, List, Mapping, Optional

from podtune.errors import InputError
from podtune.model_files.gguf.architectures import unexportable

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece spells one.

_Step = Dict[str, Any]

_GPT2, _DIGIT = "byte-level", "each digit"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str) -> str:
    return (
        _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING
    )


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDING


#: llama.cpp's name for some splits, and for whether a word in the vocabulary skips the merges.
_NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_by_words(r"\p{N}"),), False): "qwen2",
    ((_by_words(r"\p{N}{1,3}"),), False): "dbrx",
    ((_by_words(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_by_case(r"\p{N}"),), True): "tekken",
    ((_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), False): "gpt-4o",
}


def is_byte_level(description: Mapping[str, Any]) -> bool:
    """`description` is the content of a tokenizer.json."""
    return any(step["type"] == "ByteLevel" for step in _steps(description["pre_tokenizer"]))


def byte_level_name(description: Mapping[str, Any]) -> str:
    for step in _steps(description["normalizer"]):
        if step["type"] != "NFC":  # That one leaves nearly all text as it is.
            raise _unnamed("normalizer", step)
    splits = tuple(filter(None, map(_split_of, _steps(description["pre_tokenizer"]))))
    ignores_merges = bool(description["model"].get("ignore_merges"))
    if (splits, ignores_merges) not in _NAMES:
        whole = {**description["pre_tokenizer"], "ignore_merges": ignores_merges}
        raise _unnamed("pre-tokenizer", whole)
    return _NAMES[splits, ignores_merges]


def prepend_scheme(description: Mapping[str, Any]) -> str:
    """Return which runs of text between added tokens get a space: always, first or never."""
    scheme, spells_spaces = "never", False
    for step in _steps(description["normalizer"]):
        if step == {"type": "Prepend", "prepend": SPACE}:
            scheme = "always"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            spells_spaces = True
        else:
            raise _unnamed("normalizer", step)
    for step in _steps(description["pre_tokenizer"]):
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            # llama.cpp never splits, which matters only if a token could span the split.
            if step["split"] and any(SPACE in token[1:] for token in description["model"]["vocab"]):
                raise _unnamed("pre-tokenizer", step)
            scheme, spells_spaces = step["prepend_scheme"] if scheme == "never" else scheme, True
        elif not (spells_spaces and step.get("pattern") == {"String": " "}):  # None is left.
            raise _unnamed("pre-tokenizer", step)
    if not spells_spaces:
        raise _unnamed("pre-tokenizer", description["pre_tokenizer"])
    return scheme


def _steps(stage: Optional[_Step]) -> List[_Step]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    members = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for member in members for step in _steps(member)]


def _split_of(step: _Step) -> Optional[str]:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step["use_regex"] else None
    if step == {"type": "Digits", "individual_digits": True}:
        return _DIGIT
    # The two are the same for a pattern that matches every character, as all those above do.
    keeps_matches = (step.get("behavior"), step.get("invert")) in (
        ("Isolated", False),
        ("Removed", True),
    )
    if keeps_matches and "Regex" in step["pattern"]:
        return step["pattern"]["Regex"]
    raise _unnamed("pre-tokenizer", step)


def _unnamed(stage: str, step: Optional[_Step]) -> InputError:
    shown = json.dumps(step, ensure_ascii=False)
    shown = shown if len(shown) < 500 else f"{shown[:500]}..."
    return unexportable(
        f"podtune knows no rule of llama.cpp's that matches its tokenizer's {stage}, {shown}"
    )
