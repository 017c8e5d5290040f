import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from podtune.data.batches import Batches, Example
from podtune.data.packing import pack


def numbered_examples(lengths):
    """Every token and label of every example is different."""
    starts = np.cumsum([1, *lengths])
    return [Example(np.arange(a, b), np.arange(a, b) + 1000) for a, b in zip(starts, starts[1:])]


def unpack(batch):
    """The examples of a batch, after checking that it is laid out as the programs expect."""
    assert {array.dtype for array in batch} == {np.dtype(np.int32)}
    for tokens, labels, positions, segments in zip(*batch):
        used = np.count_nonzero(segments)
        assert not (tokens[used:].any() or positions[used:].any() or segments[used:].any())
        assert (labels[used:] == -1).all()
        assert (np.diff(segments[:used]) >= 0).all()
        for segment in range(1, segments.max() + 1):
            mine = segments == segment
            assert positions[mine].tolist() == list(range(mine.sum()))
            yield tokens[mine].tolist(), labels[mine].tolist()


def epoch(batches, number):
    steps = range(number * batches.steps_per_epoch, (number + 1) * batches.steps_per_epoch)
    return [example for step in steps for example in unpack(batches.at(step + 1))]


@given(
    lengths=st.lists(st.integers(1, 24), min_size=1, max_size=40),
    batch_size=st.integers(1, 5),
    seed=st.integers(0, 2**32 - 1),
    number=st.integers(0, 3),
)
def test_an_epoch_holds_every_token_once(lengths, batch_size, seed, number):
    examples = numbered_examples(lengths)
    batches = Batches(examples, batch_size=batch_size, sequence_length=24, seed=seed)
    assert sorted(epoch(batches, number)) == [(t.tolist(), s.tolist()) for t, s in examples]
    assert batches.at(batches.steps_per_epoch).tokens.shape == (batch_size, 24)


def many(seed):
    lengths = np.random.RandomState(1).randint(2, 12, 60)
    return Batches(numbered_examples(lengths), batch_size=3, sequence_length=32, seed=seed)


def test_a_batch_does_not_depend_on_the_steps_asked_for_before():
    batches = many(seed=5)
    in_order = {step: batches.at(step) for step in range(1, 14)}
    for step in (13, 2, 7):
        np.testing.assert_array_equal(many(seed=5).at(step), in_order[step])
        np.testing.assert_array_equal(batches.at(step), in_order[step])


def test_each_epoch_and_seed_has_its_own_order_and_neighbours():
    def neighbours(examples):
        return {(a[0][0], b[0][0]) for a, b in zip(examples, examples[1:])}

    first = neighbours(epoch(many(seed=5), 0))
    for other in (epoch(many(seed=5), 1), epoch(many(seed=6), 0)):
        assert len(first & neighbours(other)) < len(first) / 2
    assert many(seed=5).rows == many(seed=6).rows


def test_data_smaller_than_a_batch_is_trained_whole_at_every_step():
    batches = Batches(numbered_examples([9, 3, 8]), batch_size=4, sequence_length=10, seed=0)
    for step in (1, 2, 3):
        assert sorted(batches.at(step).tokens.flat)[-20:] == list(range(1, 21))


@pytest.mark.parametrize(("shortest", "longest"), [(5, 40), (30, 64), (20, 200), (1, 512)])
def test_packing_is_tight(shortest, longest):
    lengths = np.random.RandomState(0).randint(shortest, longest + 1, 5000)
    rows = pack(lengths, 512)
    assert max(lengths[row].sum() for row in rows) <= 512
    assert lengths.sum() / (512 * len(rows)) > 0.95
