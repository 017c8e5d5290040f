"""Spell single tokens, which may hold only part of a character."""

import re
from typing import TYPE_CHECKING, Dict, Sequence

from transformers.convert_slow_tokenizer import bytes_to_unicode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}  # In byte-level BPE.
_FALLBACK = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's token for one byte.


class Speller:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that begins a text, so this goes first.
        self._context = tokenizer.encode("a", add_special_tokens=False)
        self._known: Dict[int, bytes] = {}

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of some tokens, special ones included."""
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._find_bytes(token)
        return self._known[token]

    def name_of(self, token: int) -> str:
        r"""Return the token's text, or for part of a character a name such as `bytes:\xe2\x80`."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _find_bytes(self, token: int) -> bytes:
        text = self.decode([*self._context, token])[len(self.decode(self._context)) :]
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if "\N{REPLACEMENT CHARACTER}" in text:
            if fallback := _FALLBACK.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(_BYTE_OF[symbol] for symbol in piece)
        return text.encode()
