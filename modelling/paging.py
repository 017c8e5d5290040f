"""The sizes of the key-value cache, which is a pool of pages that all sequences draw on."""

from .config import ModelConfig

PAGE_SIZE = 16  # positions
_USUAL_LENGTH = 2048
# Plain attention reads a whole context for every token, however little of it is filled.
_DEFAULT_CONTEXT, _DEFAULT_PLAIN_CONTEXT = 16384, 4096


def default_context(config: ModelConfig) -> int:
    """Return the most tokens of a sequence, for a job that does not know its prompts."""
    limit = _DEFAULT_CONTEXT if config.execution.fused else _DEFAULT_PLAIN_CONTEXT
    return min(config.max_positions, limit)


def count_pages(length: int) -> int:
    return -(-length // PAGE_SIZE)


def pool_pages(slots: int, context: int, beams: int = 1) -> int:
    """Return enough pages for one request of full length, and for usual ones in the other slots."""
    return beams * count_pages(context) + (slots - beams) * count_pages(min(context, _USUAL_LENGTH))
