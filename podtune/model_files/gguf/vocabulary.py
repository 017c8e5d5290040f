"""Write a tokenizer, its start and end tokens and its chat template under GGUF's keys."""

import json
from typing import Any, Dict, List, Mapping, Optional, Tuple

import gguf
from gguf import TokenType

from modelling import ModelConfig
from podtune.console import warn
from podtune.data.chat import ChatTemplate
from podtune.data.token_rules import added_tokens
from podtune.model_files.gguf.architectures import unexportable
from podtune.model_files.gguf.splitting import SPACE, byte_level_name, is_byte_level, prepend_scheme
from podtune.model_files.source import ModelSource
from podtune.model_files.weights import list_some

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}

_Description = Mapping[str, Any]  # The content of a tokenizer.json.


def add_tokenizer(writer: gguf.GGUFWriter, source: ModelSource, config: ModelConfig) -> None:
    source.require_embedded_vocabulary(config)
    description = _describe(source.tokenizer)
    tokens, types = _list_tokens(description, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    template = source.begin_chats() if source.tokenizer.chat_template else None
    merges = [m.split(" ") if isinstance(m, str) else m for m in description["model"]["merges"]]
    if is_byte_level(description):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(byte_level_name(description))
        # llama.cpp needs a merge, and this one never applies: SPACE is not a byte's spelling.
        writer.add_token_merges([" ".join(pair) for pair in merges] or [f"{SPACE} {SPACE}"])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_adds_space(prepend_scheme(description), source, template))
        writer.add_token_scores(_scores(tokens, merges))
        if TokenType.UNKNOWN in types:
            writer.add_unk_token_id(types.index(TokenType.UNKNOWN))
    _add_stripping(writer, description)
    _add_start(writer, source, template)
    _add_ends(writer, source, template)
    if template:
        own = source.tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        writer.add_chat_template([{"name": name, "template": text} for name, text in named.items()])


def _describe(tokenizer: Any) -> _Description:
    if not tokenizer.is_fast:
        raise unexportable(f"its tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise unexportable(f"its tokenizer is {model['type']}, and only BPE is implemented")
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unexportable(f"llama.cpp has no place for its tokenizer's {option}")
    # Gemma spells a few bytes as themselves.
    spelt = {
        *model["vocab"],
        *(f"<0x{ord(t):02X}>" for t in model["vocab"] if len(t) == 1 and t.isascii()),
    }
    if not is_byte_level(description) and not (model["byte_fallback"] and spelt >= _BYTES):
        raise unexportable("its tokenizer is not byte-level, and has no byte_fallback")
    return description


def _list_tokens(description: _Description, rows: int) -> Tuple[List[str], List[TokenType]]:
    """Return a token and its type for each row of the embedding."""
    model, has_pieces = description["model"], not is_byte_level(description)
    found: Dict[int, Tuple[str, TokenType]] = {
        number: (text, TokenType.BYTE if has_pieces and text in _BYTES else TokenType.NORMAL)
        for text, number in model["vocab"].items()
    }
    for token in description["added_tokens"]:
        text, number = token["content"], token["id"]
        if token["special"]:
            is_unknown = has_pieces and text == (model["unk_token"] or "<unk>")
            found[number] = text, TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        elif not (has_pieces and SPACE in text and number in found):  # It would print as SPACE.
            found[number] = text, TokenType.USER_DEFINED
    listed = [found.get(row, (f"[unused row {row}]", TokenType.UNUSED)) for row in range(rows)]
    return [text for text, _ in listed], [kind for _, kind in listed]


def _scores(tokens: List[str], merges: List[List[str]]) -> List[float]:
    """llama.cpp first joins the pair whose token has the highest score."""
    ranks: Dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _sample_chat(template: ChatTemplate) -> str:
    return template.prompt([{"role": "user", "content": "Hello"}], "A chat of one message")


def _adds_space(scheme: str, source: ModelSource, template: Optional[ChatTemplate]) -> bool:
    """llama.cpp can only add one always or never. For "first", suit the model's usual input."""
    if scheme != "first":
        return scheme == "always"
    if template and _sample_chat(template).startswith(tuple(source.tokenizer.get_added_vocab())):
        warn(
            "llama.cpp cannot put a space before only the first word, as this tokenizer does. "
            "Chats get the right tokens there. Begin a plain prompt with a space."
        )
        return False
    warn("Unlike this tokenizer, llama.cpp puts a space after any special token in a prompt.")
    return True


def _add_stripping(writer: gguf.GGUFWriter, description: _Description) -> None:
    """llama.cpp drops the space after added tokens only for a model that is named as Phi-3."""
    added = {token["content"]: token for token in description["added_tokens"]}
    unstripped = {text for text, token in added.items() if not token["rstrip"]}
    is_phi3 = unstripped == _UNSTRIPPED_IN_PHI3 and "</s>" in added
    if is_phi3:
        writer.add_name("Phi-3")
    options = ("lstrip", "single_word") if is_phi3 else ("lstrip", "rstrip", "single_word")
    for option in options:
        if ignored := [text for text, token in added.items() if token[option]]:
            warn(f"llama.cpp ignores the tokenizer's {option} on {list_some(ignored)}.")


def _add_start(
    writer: gguf.GGUFWriter, source: ModelSource, template: Optional[ChatTemplate]
) -> None:
    start = added_tokens(source.tokenizer)[0]
    if len(start) > 1:
        raise unexportable(f"its tokenizer adds {len(start)} start tokens, and llama.cpp adds one")
    writer.add_bos_token_id(start[0] if start else source.bos_token_id)
    writer.add_add_bos_token(bool(start))
    writer.add_add_eos_token(False)
    spelt = str(source.tokenizer.decode(start))
    if template and not _sample_chat(template).startswith(spelt):
        warn("The chat template writes no start token, but llama.cpp will add one to chats.")


def _add_ends(
    writer: gguf.GGUFWriter, source: ModelSource, template: Optional[ChatTemplate]
) -> None:
    turn_ends = [end for end in (template.end_ids if template else []) if end in source.vocabulary]
    ends = list(dict.fromkeys([source.eos_token_id, *turn_ends, *source.eos_token_ids]))
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, end in zip(places, ends):
        add(end)
    if others := [str(source.tokenizer.decode([end])) for end in ends[len(places) :]]:
        warn(f"GGUF holds three end tokens, so llama.cpp may not stop at {list_some(others)}.")
