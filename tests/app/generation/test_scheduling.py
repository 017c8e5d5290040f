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

    config, capacity = SimpleNamespace(encoder=None), 400

    def __init__(self, slots_per_copy, copies=1, pages=1000):
        self.slots_per_copy, self.copies, self.pages_per_copy = slots_per_copy, copies, pages
        self.calls = []  # For each step, the last token of each row.
        self.sizes = []

    def extend(self, rows):
        self.calls.append([row.tokens[-1] for row in rows])
        self.sizes.append([len(row.tokens) for row in rows])
        return [30 * np.eye(SIZE, dtype=np.float32)[row.tokens[-1] - 1] for row in rows]

    def copy(self, moves):
        pass


class CheckedCountdown(Countdown):
    """For single beams that are never cancelled: every step must take every unfinished text."""

    unfinished = None

    def extend(self, rows):
        going_on = {(row.copy, row.pages[0]): row.tokens[0] for row in rows if row.start}
        assert going_on == (self.unfinished or {})
        assert len({(row.copy, row.pages[0]) for row in rows}) == len(rows)
        self.unfinished = {(r.copy, r.pages[0]): r.tokens[0] - 1 for r in rows if r.tokens[0] > 1}
        return super().extend(rows)


def request(start, length=1, **options):
    prompt = [start] * length
    return Request(str(start), prompt, rules(prompt, [0], capacity=length + 19, **options), (0,))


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
    assert all(len(call) <= min(batch_size, slots * copies) for call in program.calls)


@pytest.mark.parametrize("slots, batch_size", [(2, 100), (100, 2)])
def test_a_finished_slot_takes_the_next_prompt_at_once(slots, batch_size):
    program = CheckedCountdown(slots)
    outputs = stream(program, [5, 2, 1, 3], batch_size)
    list(next(outputs)[1])
    assert program.calls == [[5, 2], [4, 1], [3, 1], [2, 3], [1, 2]]


def test_a_token_is_handed_over_before_the_next_is_computed():
    program = CheckedCountdown(2)
    outputs = stream(program, [5, 5])
    assert next(next(outputs)[1]).id == 4
    assert program.calls == [[5, 5]]


def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_others():
    program = Countdown(3)
    engine = Engine(program)
    decoding = engine.submit(request(9))
    engine.step()
    long, short = engine.submit(request(3, length=300)), engine.submit(request(2, length=5))
    take_steps(engine, 3)
    assert program.sizes == [[1], [1, 5, 122], [1, 1, 126], [1, 52]]
    assert [ids_of(each.tokens) for each in (decoding, long, short)] == [[8, 7, 6, 5], [2], [1, 0]]


def test_short_prompts_never_take_all_of_a_step_from_the_oldest():
    program = Countdown(8)
    engine = Engine(program)
    for length in (300, *[60] * 7):
        engine.submit(request(1, length=length))
    engine.step()
    assert program.sizes == [[60, 36, 32]]


def test_small_requests_overtake_a_large_one_only_as_far_as_they_leave_it_room():
    program = Countdown(8, pages=12)
    engine = Engine(program)
    first, large = (engine.submit(request(start, length=100)) for start in (3, 9))  # 8 pages each
    small = [engine.submit(request(8)) for _ in range(3)]  # 2 pages each
    engine.step()
    assert [bool(each.tokens) for each in (first, large, *small)] == [
        True,
        False,
        True,
        True,
        False,
    ]
    take_steps(engine, 3)
    assert first.is_done and large.tokens and not small[2].tokens


def test_a_request_waits_until_the_cache_has_room_for_all_that_it_may_write():
    program = Countdown(3, pages=5)
    engine = Engine(program)
    for start in (2, 3, 4):
        engine.submit(request(start))  # 20 tokens, which are two pages
    take_steps(engine, 3)
    assert program.calls == [[2, 3], [1, 2], [1, 4]]
    with pytest.raises(InputError, match="no room for 3 beams of 20 tokens"):
        engine.submit(request(5, num_beams=3))


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 4))
def test_requests_share_no_slot_and_each_lies_on_one_copy(per_copy, beams, copies):
    slots = Slots(Countdown(per_copy * beams, copies))
    taken = [slots.take(beams, 1) for _ in range(per_copy * copies)]
    assert sorted(slot for each in taken for slot in each) == list(range(len(slots)))
    for number, each in enumerate(taken):
        assert [slot % copies for slot in each] == beams * [number % copies]
    assert slots.take(1, 1) == []
    slots.release(taken[-1])
    assert (slots.take(beams + 1, 1), slots.take(beams, 1)) == ([], taken[-1])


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
    assert program.calls == [[9], [8, 1], [3], [2], [1]]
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
    assert program.calls == [[9, 9], [1]]


def test_narrow_requests_do_not_overtake_a_wide_one():
    program = Countdown(2)
    engine = Engine(program)
    for each in (request(3), request(9, num_beams=2, max_new_tokens=2), request(1)):
        engine.submit(each)
    take_steps(engine, 9)
    assert program.calls == [[3], [2], [1], [9], [8, 1], [1]]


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
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "extend", interrupt)
        engine.step()
    assert running.is_done and isinstance(running.error, RunError)
    take_steps(engine, 2)
    assert (ids_of(waiting.tokens), waiting.error) == ([1, 0], None)
