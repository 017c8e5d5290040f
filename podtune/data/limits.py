"""How large a record may be. Beyond this, a file is refused before it can fill the memory."""

from podtune.errors import InputError

RECORD_CHARACTERS = 32_000_000  # A plain-text file that is one example may be of any size.
PAIR_CHARACTERS = 4_000_000  # These are tokenised in one piece, at over 100 bytes a character.
NESTING = 100


def too_large(place: object, advice: str) -> InputError:
    return InputError(
        f"{place}: a record has more than {RECORD_CHARACTERS:,} characters, which is the limit. "
        + advice
    )
