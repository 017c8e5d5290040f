"""The training program against Transformers and PyTorch's AdamW, a step at a time."""

import copy

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F

from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.training import AdamW, TrainingProgram

LENGTH = 24
SETTINGS = AdamW(eps=1e-6, weight_decay=0.1, max_grad_norm=0.5)


def random_batch(seed, rows=3):
    """Packed rows with some padding, and the examples in them as (tokens, labels)."""
    random = np.random.default_rng(seed)
    batch = Batch(*np.zeros((4, rows, LENGTH), np.int32))
    batch.labels[:] = -1
    examples = []
    for row in range(rows):
        edges = [0, *sorted(random.choice(range(2, LENGTH + 1), 2, replace=False))]
        for segment, (start, end) in enumerate(zip(edges, edges[1:]), 1):
            tokens, labels = random.integers(257, size=(2, end - start))
            labels[: random.integers(end - start)] = -1
            batch.tokens[row, start:end], batch.labels[row, start:end] = tokens, labels
            batch.positions[row, start:end] = range(end - start)
            batch.segments[row, start:end] = segment
            examples.append((torch.tensor(tokens), torch.tensor(labels)))
    return batch, examples


def reference_steps(model, count):
    model = copy.deepcopy(model)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, SETTINGS.weight_decay), (False, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-2, eps=SETTINGS.eps)
    results = []
    for number in range(1, count + 1):
        _, examples = random_batch(number)
        logits = torch.cat([model(tokens[None]).logits[0] for tokens, _ in examples])
        loss = F.cross_entropy(
            logits, torch.cat([labels for _, labels in examples]), ignore_index=-1
        )
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
        optimiser.step()
        results.append((loss.item(), norm.item()))
    return np.array(results), dict(model.named_parameters())


def program_for(model, device="cpu", precision="float32", tp=2, dropout=None, seed=0, **options):
    device = Device(device, precision)
    config = device.model_config(model.config.to_dict(), tp, dropout)
    options = {"micro_batch_size": 2, "sequence_length": LENGTH, **options}
    return TrainingProgram(config, device, SETTINGS, seed=seed, **options)


def train(model, count=3, **options):
    with program_for(model, **options) as program:
        program.load(model.state_dict().__getitem__)
        results = [program.step(random_batch(n)[0], n, 1e-2) for n in range(1, count + 1)]
        assert not any(result.skipped for result in results)
        return np.array([result[:2] for result in results]), dict(program.tensors())


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 1},
        {"tp": 2, "recompute": True},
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
