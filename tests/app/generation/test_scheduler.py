import numpy as np
from generation_rules import rules
from hypothesis import given
from hypothesis import strategies as st

from podtune.generation.sampling import Sampler
from podtune.generation.scheduler import Scheduler, lanes_of, slots_for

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
    lanes = lanes_of(slots, beams=1, copies=1)
    return Scheduler(program, lanes, prompts, lambda i: Sampler(rules(prompts[i], [0]), [0]))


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


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4))
def test_lanes_share_no_slot_and_each_lies_on_one_copy(prompts, beams, copies):
    slots = slots_for(prompts, beams, copies)
    lanes = lanes_of(slots, beams, copies)
    assert prompts <= len(lanes) < prompts + copies
    assert sorted(slot for lane in lanes for slot in lane) == list(range(slots))
    for number, lane in enumerate(lanes):
        assert [slot % copies for slot in lane] == beams * [number % copies]
