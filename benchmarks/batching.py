"""Many prompts of mixed lengths, each continued to the end of its sentence."""

import random
from functools import partial
from typing import Callable, Dict, List, Mapping, NamedTuple

from .harness import Measurement
from .peers import transformers
from .rows import EAGER, GPT2, OURS, Agreement, Row, Setup, Target, ready

# Model-written.
_PASSAGE = """
The harbour town woke late on the day of the fair. Fishermen who had been out since midnight sold
their catch from the quay, while children ran between the stalls looking for the man with the
paper kites. Nobody could remember a warmer autumn. The mayor, who disliked speeches, said only
that the new bridge would open in spring and that the council had found the money to repair the
school. In the afternoon a band from the next valley played in the square until the rain came, and
then everyone crowded into the old customs house, where the baker had laid out long tables. Two
sisters who kept the lighthouse told a visitor from the city how the great storm had carried a
boat over the sea wall and left it in their garden, where it still holds their tomatoes
"""
_WORDS = _PASSAGE.split()


class Prompts(NamedTuple):
    model: str
    device: str
    precision: str
    texts: List[str]
    stop: str = "."
    most_new_tokens: int = 48


def ours(prompts: Prompts, slots: int) -> Callable[[], List[List[int]]]:
    import podtune

    loaded = podtune.load(
        prompts.model,
        device=prompts.device,
        precision=prompts.precision,
        batch_size=slots,
        stop=prompts.stop,
        max_new_tokens=prompts.most_new_tokens,
    )
    return lambda: [result.token_ids for result in loaded.generate(prompts.texts)]


def row(setup: Setup) -> Row:
    draw = random.Random(0)
    spans = [(draw.randrange(len(_WORDS) - 48), draw.randint(4, 48)) for _ in range(setup.prompts)]
    texts = [" ".join(_WORDS[start : start + count]) for start, count in spans]
    prompts = Prompts(setup.pretrained(GPT2), setup.device, setup.fastest_precision, texts)
    # Large batches read the weights less often, and small ones waste less. Either may win.
    entries = {
        f"{EAGER}, batches of {size}": ready(partial(transformers.batcher, prompts, size))
        for size in (len(texts), max(1, len(texts) // 4))
    }
    targets = [Target(name, 2) for name in entries]
    entries[OURS] = ready(partial(ours, prompts, setup.slots))
    title = f"{len(texts)} mixed prompts, GPT-2, {prompts.precision}"
    return Row(title, entries, targets, partial(_check, prompts.precision), rounds=2)


def _check(precision: str, found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
    """In bfloat16, close calls change many of the texts."""
    expected, agreements = next(iter(found.values())).last_result, {}
    for name, own in found.items():
        same = sum(a == b for a, b in zip(own.last_result, expected))
        tokens = sum(map(len, own.last_result))
        holds = same >= len(expected) * (1 if precision == "float32" else 0.5)
        agreements[name] = Agreement(holds, f"{same} texts equal, {tokens} tokens")
    return agreements
