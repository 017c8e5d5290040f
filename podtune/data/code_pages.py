"""Guessing the encoding of text that is not Unicode.

In short texts, charset-normalizer takes Western accents for Czech ones and Hebrew for Russian. So
alphabets are judged here by their letters, and it decides only among Chinese, Japanese and Korean.
"""

import re
from collections import Counter
from typing import List, Optional

_WESTERN = "áéíóúñü àâæçèéêëîïôœùûü äöüß àáâãçéêíóôõú àèéìòóù åäöæøé áðéíóúýþæö àçèéíïòóúü äöõüšž"
# The letters beyond ASCII of each language. Earlier code pages are commoner.
_LATIN = {
    "cp1252": _WESTERN,
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű čćđšž ăâîşţ",
    "cp1254": "âçğıîİöşûü",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
    "mac_roman": _WESTERN,
    "cp850": _WESTERN,
}
# Well over half of any text in these scripts.
_COMMONEST_LETTERS = {
    "cp1251": "оеаинтсрвлкмі",
    "cp1253": "αοιετσνηυρπκμάςίέό",
    "cp1255": "יוהלמארתבשנעם",
    "cp1256": "اليمونرتبةعده",
    "cp874": "านรอกเงมยลวดทสี่้ั",
}
_EAST_ASIAN = ["cp932", "cp936", "cp949", "cp950"]
_ANYWHERE = "\u2019\u2013\u2014\u2026\u00b4\u00b7\u00a0\u00ad"  # Apostrophes, dashes and spaces.
_OUTSIDE_WORDS = "\u2018\u00d7“”„«»•€£¥¢©®™°±µ²³¼½¾§¿¡ºª÷"
_SUSPECT = re.compile(r"(?<=(.))([^\0-\x7f])(?=(.))", re.DOTALL)
_RUN = re.compile(r"[^\0-\x7f\u00a0]{4,}")
_FEW = 0.1  # Shares of the characters beyond ASCII that are out of place.
_MANY = 0.4
_MOST = 0.55
_TELLING_LETTERS = 4
_SAMPLED_BYTES = 2**16


def guess_code_page(sample: bytes) -> Optional[str]:
    """`sample` has whole lines that are not ASCII."""
    oddness = {page: _oddness(sample[:_SAMPLED_BYTES], page) for page in _LATIN}
    best = min(oddness, key=oddness.__getitem__)
    western = oddness["cp1252"]
    # Names from several languages are odd too, so a rival needs more than a few letters to fit.
    is_telling = len({byte for byte in sample if byte > 127}) >= _TELLING_LETTERS or western > _MANY
    if oddness[best] < _FEW and oddness[best] < western / 2 and is_telling:
        return best
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    beyond_ascii = len(sample) - len(sample.decode("ascii", "ignore"))
    if western <= _FEW or in_runs < beyond_ascii * _MANY:
        return "cp1252" if western <= 1 else None
    common = {
        page: sum(map(sample.decode(page, "ignore").lower().count, letters))
        for page, letters in _COMMONEST_LETTERS.items()
    }
    if max(common.values()) > beyond_ascii * _MOST:
        return max(common, key=common.__getitem__)

    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=_EAST_ASIAN).best()
    return match.encoding if match else None


def _oddness(sample: bytes, code_page: str) -> float:
    """The share of characters that are out of place, or more than 1 if some do not exist."""
    try:
        text = sample.decode(code_page)
    except UnicodeError:
        return 2.0
    total = len(text) - len(text.encode("ascii", "ignore"))
    # A script with two bytes to a character reads as long runs of letters and signs.
    text = _RUN.sub(lambda run: run[0] if run[0].isalpha() else " ", text)
    letters: List[str] = []
    fitting = 0
    for before, character, after in _SUSPECT.findall(f" {text} "):
        if character in _ANYWHERE:
            fitting += 1
        elif character in _OUTSIDE_WORDS:
            fitting += not (after.isalpha() and (before.isalpha() or character in "£¥"))
        elif not (character.isupper() and before.islower()):
            letters.append(character)
    counts = Counter(letters)
    fitting += max(
        sum(counts[letter] for letter in {*alphabet, *alphabet.upper()})
        for alphabet in _LATIN[code_page].split()
    )
    return 1 - fitting / max(total, 1)
