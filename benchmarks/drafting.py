"""`--draft ngram` beside no draft, on a task that copies from its prompt and one that cannot."""

from functools import partial
from typing import Callable, Dict, List, Mapping, Optional

from .decoding import through_engine
from .harness import Measurement
from .rows import OURS, SMOLLM2, Agreement, Row, Setup, Target, ready

_DRAFTED = f"{OURS}, ngram"
_CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity > 0:
            subtotal += item.price * item.quantity
    tax = round(subtotal * tax_rate, 2)
    return subtotal + tax
"""
#: Each task's prompt, and the least speed that the draft should give on it.
_TASKS = {
    "copying": (f"Rename `subtotal` to `net` in this function.\n\n```python\n{_CODE}```", 1.5),
    "inventing": ("Explain why the sky is blue.", 0.95),
}


def ours(model: str, setup: Setup, prompt: str, draft: Optional[str]) -> Callable[[], List[int]]:
    import podtune

    where = {"device": setup.device, "precision": "float32", "batch_size": 1, "max_context": 512}
    loaded = podtune.load(model, draft=draft, **where)
    options = {"chat": True, "max_new_tokens": 2 * setup.new_tokens}
    # Each round reads the prompt anew, as a user's one request would.
    return partial(through_engine, loaded, prompt, reuses_cache=False, **options)


def row(setup: Setup, task: str) -> Row:
    model, (prompt, least) = setup.pretrained(f"{SMOLLM2}-Instruct"), _TASKS[task]
    entries = {
        OURS: ready(partial(ours, model, setup, prompt, None)),
        _DRAFTED: ready(partial(ours, model, setup, prompt, "ngram")),
    }

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        expected = found[OURS].last_result
        return {
            name: Agreement(own.last_result == expected, f"{len(own.last_result)} tokens")
            for name, own in found.items()
        }

    title = f"Draft for SmolLM2-135M-Instruct, {task}, float32"
    return Row(title, entries, [Target(OURS, least, program=_DRAFTED)], check, rounds=7)
