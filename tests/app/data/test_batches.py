import numpy as np
import pytest
import tiny_models
from hypothesis import given
from hypothesis import strategies as st

from podtune.data.batches import Batches, EvaluationBatches, Example, pack
from podtune.data.pieces import Piece
from podtune.data.report import show_examples
from podtune.data.tally import Place
from podtune.errors import InputError


def example(tokens, labels, source=None):
    return Example(tokens, labels, np.ones(len(tokens), bool), source)


def numbered_examples(lengths):
    """Every token and label of every example is different."""
    starts = np.cumsum([1, *lengths])
    return [example(np.arange(a, b), np.arange(a, b) + 1000) for a, b in zip(starts, starts[1:])]


def unpack(batch):
    """The examples of a batch, after checking that it is laid out as the programs expect."""
    assert {array.dtype for array in batch[:4]} == {np.dtype(np.int32)}
    for tokens, labels, positions, segments in zip(*batch[:4]):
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
    assert sorted(epoch(batches, number)) == [(t.tolist(), s.tolist()) for t, s, *_ in examples]
    assert batches.at(batches.steps_per_epoch).tokens.shape == (batch_size, 24)


def many(seed):
    lengths = np.random.RandomState(1).randint(2, 12, 60)
    return Batches(numbered_examples(lengths), batch_size=3, sequence_length=32, seed=seed)


def test_a_batch_does_not_depend_on_the_steps_asked_for_before():
    batches = many(seed=5)
    in_order = {step: batches.at(step)[:4] for step in range(1, 14)}
    for step in (13, 2, 7):
        np.testing.assert_array_equal(many(seed=5).at(step)[:4], in_order[step])
        np.testing.assert_array_equal(batches.at(step)[:4], in_order[step])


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


def test_the_order_is_the_one_that_checkpoints_rely_on():
    lengths = [3, 3, 5, 2, 3, 7, 5, 2, 3, 9, 4, 4]
    examples = [example(*np.full((2, length), n)) for n, length in enumerate(lengths, start=1)]
    batches = Batches(examples, batch_size=2, sequence_length=12, seed=5)
    order = [[tokens[0] for tokens, _ in epoch(batches, number)] for number in (0, 1)]
    assert order == [
        [10, 9, 6, 3, 7, 11, 1, 12, 2, 5, 8, 4],
        [7, 11, 5, 12, 9, 2, 4, 8, 10, 1, 6, 3],
    ]


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=20))
def test_a_source_has_the_segment_of_its_target(lengths):
    examples = [
        example(*np.full((2, target), n), np.full(source, 100 + n))
        for n, (source, target) in enumerate(lengths, start=1)
    ]
    batch = Batches(examples, batch_size=20, sequence_length=12, seed=0).at(1)
    sources = batch._make(
        [batch.source_tokens, np.full_like(batch.labels, -1), *batch[5:], *[None] * 3]
    )
    found = [(source, target) for (source, _), (target, _) in zip(unpack(sources), unpack(batch))]
    assert sorted(found) == [(each.source.tolist(), each.tokens.tolist()) for each in examples]
    np.testing.assert_array_equal(batch.segments.max(1), batch.source_segments.max(1))


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_evaluation_sees_every_token_once_and_knows_its_record(prepared, batch_size):
    sizes = [3, 40, 9, 2, 17, 5]
    corpus = prepared(
        [{"text": chr(65 + n) * size} for n, size in enumerate(sizes)], append_eos=False
    )
    batches, seen = EvaluationBatches(corpus, batch_size=batch_size), []
    for batch, records in batches:
        np.testing.assert_array_equal(records, np.where(batch.segments, batch.tokens - 65, -1))
        seen += records[batch.labels >= 0].tolist()
    assert np.bincount(seen).tolist() == [size - 1 for size in sizes]
    assert len(batches) == len(list(batches))


@pytest.mark.parametrize("fraction", [1e-9, 0.1, 0.5, 0.999])
def test_holding_out_keeps_equal_prompts_together(prepared, fraction):
    corpus = prepared([{"prompt": f"{n % 50:02}", "completion": str(n)} for n in range(200)])
    training, validation = corpus.hold_out(fraction, seed=1)
    prompts = [{tuple(each.tokens[:2]) for each in part} for part in (training, validation)]
    assert not prompts[0] & prompts[1]
    assert sorted([*training.record_numbers, *validation.record_numbers]) == list(range(200))
    assert validation.records == min(max(4 * round(50 * fraction), 4), 196)
    assert training.supervised_tokens + validation.supervised_tokens == corpus.supervised_tokens
    assert corpus.hold_out(fraction, 1)[1].digest == validation.digest
    assert corpus.hold_out(fraction, 2)[1].digest != validation.digest


def test_separate_supervised_spans_survive_the_cache_packing_and_batches(prepared, monkeypatch):
    """No reader makes such examples yet, so these come in place of the tokenised records."""
    turns = [f"{'q' * (1 + n % 4)}AB{'r' * (1 + n % 3)}CD{n}".encode() for n in range(700)]
    pieces = (
        Piece(list(ids), bytes(chr(i).isupper() for i in ids), len(ids), number, Place(""))
        for number, ids in enumerate(turns)
    )
    monkeypatch.setattr("podtune.data.corpus.tokenise", lambda *_: pieces)
    built, corpus = (prepared([{"text": "two spans"}], 40) for _ in range(2))
    assert (built.from_cache, corpus.from_cache, corpus.supervised_tokens) == (False, True, 2800)
    assert corpus[0].mask.tolist() == [True, True, False, True, True, False, False]
    assert show_examples(corpus, tiny_models.tokenizer(), long=False).plain == (
        'Given  "q"\nLearns "AB"\nGiven  "r"\nLearns "CD"'
    )
    batches = Batches(corpus, batch_size=4, sequence_length=40, seed=0)
    expected = [(list(ids), [*(i if i in b"ABCD" else -1 for i in ids[1:]), -1]) for ids in turns]
    assert batches.rows < len(turns) / 2
    assert sorted(epoch(batches, 0)) == sorted(expected)


def test_one_long_text_is_held_out_by_rows_and_one_prompt_cannot_be(prepared):
    text = " ".join(map(str, range(1000, 1064)))
    assert [len(part) for part in prepared([{"text": text}]).hold_out(0.25, 0)] == [15, 5]
    with pytest.raises(InputError, match="two different prompts"):
        prepared([{"prompt": "p", "completion": c} for c in "ab"]).hold_out(0.5, 0)
