import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from podtune.generation.sampling import Limits, Sampler
from podtune.generation.scheduler import Scheduler
from podtune.settings import DecodingSettings

SIZE = 10


class Countdown:
    """A program that follows each token with the one below it. Token 0 ends the text."""

    def __init__(self):
        self.calls = []
        self.expected = {}

    def prefill(self, slot, token_ids):
        assert not self.expected.get(slot), "the slot is still in use"
        self.calls.append(slot)
        return self.follow(slot, token_ids[-1])

    def decode(self, tokens):
        assert tokens == {slot: token for slot, token in self.expected.items() if token}
        self.calls.append(set(tokens))
        return {slot: self.follow(slot, token) for slot, token in tokens.items()}

    def follow(self, slot, token):
        self.expected[slot] = token - 1
        return np.eye(SIZE, dtype=np.float32)[token - 1]


def schedule(program, slots, starts):
    prompts = [[start] for start in starts]
    limits = Limits(100, [0], np.arange(SIZE))
    return Scheduler(
        program,
        slots,
        prompts,
        lambda index: Sampler(prompts[index], DecodingSettings(), limits, [0]),
    )


@given(st.lists(st.integers(1, SIZE - 1), max_size=12), st.integers(1, 5))
def test_each_prompt_gets_its_own_tokens(starts, slots):
    program = Countdown()
    scheduler = schedule(program, slots, starts)
    for index, start in enumerate(starts):
        assert [token.id for token in scheduler.continuation(index)] == list(range(start))[::-1]
    assert set(program.expected) <= set(range(slots))


def test_a_finished_slot_takes_the_next_prompt_at_once():
    program = Countdown()
    list(schedule(program, 2, [5, 2, 1, 3]).continuation(0))
    assert program.calls == [0, 1, {0, 1}, 1, 1, {0, 1}, {0, 1}, {0}]


def test_a_token_is_handed_over_before_the_next_is_computed():
    program = Countdown()
    assert next(schedule(program, 2, [5, 5]).continuation(0)).id == 4
    assert program.calls == [0]
