"""Guessing the encoding of text that is not Unicode."""

from typing import Optional

_WESTERN = "cp1252"
_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1258), 874, 932, 936, 949, 950)]


def guess_code_page(sample: bytes) -> Optional[str]:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=_CODE_PAGES)
    best = matches.best()
    return best.encoding if best else _WESTERN
