"""The training program against Transformers and PyTorch's AdamW, a step at a time."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import LENGTH, SETTINGS, program_for, random_batch, reference_steps, train


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 1},
        {"tp": 2, "dp": 2, "recompute": True, "pieces": 2},
        {"tp": 1, "dp": 3, "pieces": 5, "micro_batch_size": 1},
        {"tp": 3, "micro_batch_size": 1, "micro_batches_per_pass": 2},
        {"tp": 4, "micro_batch_size": 5},
    ],
    ids=str,
)
def test_steps_follow_transformers(family, name, options):
    model = tiny_models.build(family)
    expected, expected_weights = reference_steps(model, 3)
    results, weights = train(model, device=name, **options)
    assert (expected[:, 1] > SETTINGS.max_grad_norm).all()  # so clipping is tested
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize(
    "name, precision",
    [("cpu", "bfloat16"), ("cpu", "float16"), ("ipu_model", "float16"), ("ipu_hw", "float16")],
)
def test_half_precision_stays_near_float32(family, name, precision):
    model = tiny_models.build(family)
    results, _ = train(model, device=name, precision=precision)
    expected, _ = reference_steps(model, 3)
    np.testing.assert_allclose(results[:, 0], expected[:, 0], rtol=0.02)
    # Gradients are comparable only at equal weights: Adam's first step follows their signs.
    assert results[0, 1] == pytest.approx(expected[0, 1], rel=0.02)


@pytest.mark.parametrize("name, precision", [("cpu", "bfloat16"), ("ipu_model", "float16")])
def test_masters_keep_updates_too_small_for_half_precision(name, precision):
    model = tiny_models.build("gptj")
    with program_for(model, name, precision) as program:
        program.load(model.state_dict().__getitem__)
        program.step(random_batch(1)[0], 1, 1e-6)
        moved = dict(program.tensors())["transformer.ln_f.weight"] - model.transformer.ln_f.weight
    assert ((moved.abs() > 5e-7) & (moved.abs() < 2e-6)).all()


@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
def test_scores_beyond_float16_leave_the_loss_finite(name):
    model = tiny_models.build("gpt_neo")
    attention = model.transformer.h[0].attn.attention
    with torch.no_grad():
        attention.q_proj.weight *= 200
        attention.k_proj.weight *= 200
        normed = model.transformer.h[0].ln_1(model.transformer.wte.weight)
        q, k = (p(normed)[:, : attention.head_dim] for p in (attention.q_proj, attention.k_proj))
    assert (q @ k.T).abs().max() > 65504
    with program_for(model, name, "float16") as program:
        program.load(model.state_dict().__getitem__)
        result = program.step(random_batch(1)[0], 1, 1e-2)
    assert result.loss == pytest.approx(reference_steps(model, 1)[0][0, 0], rel=0.02)


def test_an_overflowing_loss_scale_is_lowered_and_the_batch_is_not_lost(monkeypatch):
    monkeypatch.setattr("podtune.programs.training._FIRST_LOSS_SCALE", 2.0**26)
    model = tiny_models.build("gptj")
    results, _ = train(model, precision="float16")
    np.testing.assert_allclose(results, reference_steps(model, 3)[0], rtol=0.02)


@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
def test_a_step_that_is_not_finite_leaves_no_trace(name):
    model = tiny_models.build("gpt_neo")
    with torch.no_grad():
        model.transformer.wpe.weight[LENGTH] = 3e38  # overflows in the first norm
    poisoned, _ = random_batch(9)
    poisoned.positions[0, 0] = LENGTH
    expected, expected_weights = train(model, 2, device=name)
    with program_for(model, name) as program:
        program.load(model.state_dict().__getitem__)
        first = program.step(random_batch(1)[0], 1, 1e-2)
        assert program.step(poisoned, 2, 1e-2).skipped
        second = program.step(random_batch(2)[0], 3, 1e-2)
        torch.testing.assert_close(dict(program.tensors()), expected_weights, atol=0, rtol=0)
    assert [first[:2], second[:2]] == [tuple(row) for row in expected]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_dropout_depends_only_on_the_seed(family):
    model = tiny_models.build(family)
    results, _ = train(model, dropout=0.5)
    assert np.array_equal(results, train(model, dropout=0.5)[0])
    assert not np.allclose(results, train(model, dropout=0.5, seed=1)[0], rtol=1e-3)
    np.testing.assert_allclose(results, train(model, dropout=0.5, recompute=True)[0], rtol=1e-5)
    np.testing.assert_allclose(results, train(model, dropout=0.5, device="ipu_model")[0], rtol=1e-4)


def test_unsplit_weights_stay_identical_across_shards_under_dropout():
    model = tiny_models.build("gpt_neo")
    with program_for(model, "ipu_model", dropout=0.5) as program:  # strict mode shares nothing
        program.load(model.state_dict().__getitem__)
        for number in range(1, 4):
            program.step(random_batch(number)[0], number, 1e-2)
        unsplit = [
            v
            for v in program._optimiser.weights.variables.values()
            if v.replica_grouping.num_groups == 1
        ]
        assert len(unsplit) == 15
        for variable in unsplit:
            assert torch.equal(
                *(program._session._executable.read(variable._core, r) for r in (0, 1))
            )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_fast_mode_never_copies_a_weight_or_its_state(family, precision):
    program = program_for(tiny_models.build(family), precision=precision, micro_batches_per_pass=2)
    steps = list(program._session._executable.program.walk())
    assert {"matmul_into", "scatter_rows_into", "head_gradients_into"} <= {s.op.name for s in steps}
    copied = [s.outputs[0].spec for s in steps if s.op.name == "copy"]
    assert [spec for spec in copied if spec.dtype.is_floating_point and spec.shape] == []


def test_an_update_rounds_the_masters_into_the_weights_own_memory():
    model = tiny_models.build("gpt_neo")
    with program_for(model, precision="bfloat16") as program:
        program.load(model.state_dict().__getitem__)
        variables = program._optimiser.weights.variables.values()
        read = program._session._executable.read
        before = [read(variable._core, 0) for variable in variables]
        program.step(random_batch(1)[0], 1, 1e-2)
        after = [read(variable._core, 0) for variable in variables]
        assert [t.data_ptr() for t in before] == [t.data_ptr() for t in after]


def test_moments_and_counters_carry_a_run_to_another_layout():
    model = tiny_models.build("gpt_neo")
    expected, _ = reference_steps(model, 4)
    with program_for(model, tp=3) as first, program_for(model, tp=2, dp=2) as second:
        first.load(model.state_dict().__getitem__)
        for number in (1, 2):
            first.step(random_batch(number)[0], number, 1e-2)
        for kind in ("weights", "first_moments", "second_moments"):
            second.load(dict(first.tensors(kind)).__getitem__, kind)
        second.counters = first.counters
        results = [second.step(random_batch(n)[0], n, 1e-2)[:2] for n in (3, 4)]
    np.testing.assert_allclose(results, expected[2:], rtol=1e-4)


def test_copies_of_the_model_draw_different_dropout_masks():
    model = tiny_models.build("gptj")
    batch, _ = random_batch(1, rows=1)
    losses = []
    for rows in (1, 2):  # the second copy is idle, and then has the same row as the first
        with program_for(model, dp=2, dropout=0.5, micro_batch_size=1) as program:
            program.load(model.state_dict().__getitem__)
            repeated = type(batch)(*(np.repeat(field, rows, axis=0) for field in batch[:4]))
            losses.append(program.step(repeated, 1, 0.0).loss)
    assert abs(losses[0] - losses[1]) > 1e-3


def test_attention_in_pieces_saves_no_scores_and_repeats_its_dropout():
    model = tiny_models.build("gptj")

    def saved_scores(pieces):
        program = program_for(model, "ipu_model", pieces=pieces)
        steps = program._session._executable.program.walk()
        shapes = [step.attrs["buffer"].spec.shape for step in steps if "buffer" in step.attrs]
        return [shape for shape in shapes if len(shape) == 4 and shape[-1] in (LENGTH, LENGTH // 2)]

    assert saved_scores(1)
    assert not saved_scores(2)
    options = {"count": 2, "dropout": 0.3, "pieces": 2}
    expected, _ = train(model, **options, recompute=True)
    np.testing.assert_allclose(train(model, **options)[0], expected, rtol=1e-5)


@pytest.mark.slow
def test_float16_at_the_layout_of_a_pod64_learns_as_float32_does():
    model = tiny_models.build("gptj", hidden_size=64, num_attention_heads=16, num_hidden_layers=1)
    batch, _ = random_batch(1, rows=4)
    losses = []
    for options in ({"tp": 1}, {"device": "ipu_model", "precision": "float16", "tp": 16, "dp": 4}):
        with program_for(model, micro_batch_size=1, recompute=True, pieces=2, **options) as program:
            program.load(model.state_dict().__getitem__)
            losses.append([program.step(batch, n, 3e-3).loss for n in range(1, 9)])
    assert losses[1][-1] < 0.6 * losses[1][0]
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.02)
