"""The order of the engine's work, and its use of slots, on a program that has no model."""

from types import SimpleNamespace

import numpy as np
import pytest
from generation_rules import rules
from hypothesis import given
from hypothesis import strategies as st

from podtune.errors import InputError, RunError
from podtune.generation.engine import Engine
from podtune.generation.request import Request
from podtune.generation.slots import Slots

SIZE = 10


class Countdown:
    """A program that follows each token with the one below it. Token 0 ends the text."""

    config, capacity = SimpleNamespace(encoder=None), 2 * SIZE

    def __init__(self, slots_per_copy, copies=1):
        self.slots_per_copy, self.copies = slots_per_copy, copies
        self.calls = []

    def prefill(self, row):
        self.calls.append(self.slot_of(row))
        return self.follow(row)

    def decode(self, rows):
        self.calls.append({self.slot_of(row) for row in rows})
        return [self.follow(row) for row in rows]

    def copy(self, spans):
        pass

    def slot_of(self, row):
        return row.index_on_copy * self.copies + row.copy

    def follow(self, row):
        return 30 * np.eye(SIZE, dtype=np.float32)[row.tokens[-1] - 1]


class CheckedCountdown(Countdown):
    """For single beams that are never cancelled: every step must take every unfinished slot."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.expected = {}

    def prefill(self, row):
        assert not self.expected.get(self.slot_of(row)), "the slot is still in use"
        return super().prefill(row)

    def decode(self, rows):
        given = {self.slot_of(row): row.tokens[0] for row in rows}
        assert given == {slot: token for slot, token in self.expected.items() if token}
        return super().decode(rows)

    def follow(self, row):
        self.expected[self.slot_of(row)] = row.tokens[-1] - 1
        return super().follow(row)


def request(start, **options):
    return Request(str(start), [start], rules([start], [0], capacity=2 * SIZE, **options), (0,))


def stream(program, starts, batch_size=100):
    return Engine(program).stream([request(start) for start in starts], batch_size)


def ids_of(tokens):
    return [token.id for token in tokens]


def take_steps(engine, count):
    for _ in range(count):
        engine.step()


@given(st.lists(st.integers(1, SIZE - 1), max_size=12), *3 * [st.integers(1, 5)])
def test_each_prompt_gets_its_own_tokens(starts, slots, copies, batch_size):
    program = CheckedCountdown(slots, copies)
    outputs = [(prompt, ids_of(tokens)) for prompt, tokens in stream(program, starts, batch_size)]
    assert outputs == [(str(start), list(range(start))[::-1]) for start in starts]
    assert set(program.expected) <= set(range(slots * copies))
    assert all(len(call) <= batch_size for call in program.calls if isinstance(call, set))


@pytest.mark.parametrize("slots, batch_size", [(2, 100), (100, 2)])
def test_a_finished_slot_takes_the_next_prompt_at_once(slots, batch_size):
    program = CheckedCountdown(slots)
    outputs = stream(program, [5, 2, 1, 3], batch_size)
    list(next(outputs)[1])
    assert program.calls == [0, 1, {0, 1}, 1, 1, {0, 1}, {0, 1}, {0}]


def test_a_token_is_handed_over_before_the_next_is_computed():
    program = CheckedCountdown(2)
    outputs = stream(program, [5, 5])
    assert next(next(outputs)[1]).id == 4
    assert program.calls == [0]


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 4))
def test_requests_share_no_slot_and_each_lies_on_one_copy(per_copy, beams, copies):
    slots = Slots(Countdown(per_copy * beams, copies))
    taken = [slots.take(beams) for _ in range(per_copy * copies)]
    assert sorted(slot for each in taken for slot in each) == list(range(len(slots)))
    for number, each in enumerate(taken):
        assert [slot % copies for slot in each] == beams * [number % copies]
    assert slots.take(1) == []
    slots.release(taken[-1])
    assert (slots.take(beams + 1), slots.take(beams)) == ([], taken[-1])


def test_cancelling_frees_the_slots_at_once():
    program = Countdown(2)
    engine = Engine(program)
    wide, dropped, last = (
        engine.submit(each) for each in (request(9, num_beams=2), request(5), request(3))
    )
    take_steps(engine, 2)
    for continuation in (wide, dropped, wide):
        engine.cancel(continuation)
    take_steps(engine, 9)  # Those with nothing to do run nothing.
    assert program.calls == [0, {0, 1}, 0, {0}, {0}]
    assert wide.is_done and wide.error is None
    assert dropped.is_done and not dropped.tokens
    assert ids_of(last.tokens) == [2, 1, 0]


def test_closing_a_stream_cancels_its_requests():
    program = Countdown(2)
    engine = Engine(program)
    outputs = engine.stream([request(9)] * 4, batch_size=3)
    next(next(outputs)[1])
    outputs.close()
    engine.submit(request(1, num_beams=2, max_new_tokens=1))
    take_steps(engine, 3)
    assert program.calls == [0, 0]


def test_narrow_requests_do_not_overtake_a_wide_one():
    program = Countdown(2)
    engine = Engine(program)
    for each in (request(3), request(9, num_beams=2, max_new_tokens=2), request(1)):
        engine.submit(each)
    take_steps(engine, 9)
    assert program.calls == [0, {0}, {0}, 0, {0, 1}, 0]


def test_a_search_wider_than_one_copy_is_refused_and_blocks_nothing():
    engine = Engine(Countdown(2, copies=2))
    with pytest.raises(InputError, match="room for 2 beams, not 3"):
        engine.submit(request(5, num_beams=3))
    continuation = engine.submit(request(2))
    take_steps(engine, 2)
    assert ids_of(continuation.tokens) == [1, 0]


def test_an_interrupted_step_ends_the_running_requests_but_not_the_waiting(monkeypatch):
    def interrupt(rows):
        raise KeyboardInterrupt

    program = Countdown(1)
    engine = Engine(program)
    running, waiting = engine.submit(request(5)), engine.submit(request(2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "decode", interrupt)
        take_steps(engine, 2)
    assert running.is_done and isinstance(running.error, RunError)
    take_steps(engine, 2)
    assert (ids_of(waiting.tokens), waiting.error) == ([1, 0], None)
