"""What a GPU would be asked to do, as traced on `meta`. None of this needs Triton."""

from collections import Counter

import popxl
import pytest
import tiny_models
import torch
from meta_trace import MetaTrace
from stepping import batch_for, program_for

from podtune.device import Device
from podtune.programs.generation import GenerationProgram, Row
from popxl_torch import fast
from popxl_torch.engine.backends import cuda
from popxl_torch.engine.runtime import executable

LENGTH = 41  # No other size of the tiny models has this factor.


@pytest.fixture(scope="module", params=[("gptj", "none"), ("gpt_neo", "none"), ("llama", "int4")])
def decode(request):
    """Traces one step for sequences of the given lengths."""
    (family, quantize), device = request.param, Device("meta", "bfloat16")
    hf_config = tiny_models.build(family).config.to_dict()
    config = device.model_config(hf_config, 1, quantize=quantize)
    with GenerationProgram(config, device, slots=16, capacity=64) as program:

        def traced(*lengths):
            rows = [Row(0, range(4 * n, 4 * n + 4), at, [at]) for n, at in enumerate(lengths)]
            with MetaTrace() as trace:
                program.extend(rows)
            return trace

        traced(0)  # It makes the buffers.
        yield traced


def test_a_decoding_step_issues_the_same_ops_whatever_the_lengths(decode):
    short, long = decode(0, 1, 2), decode(63, 17, 40, 5)
    assert short.calls == long.calls
    assert short.names.count("cache.attend") == 2


def test_sixteen_sequences_take_as_many_ops_as_one_and_wait_once(decode):
    one, few, many = decode(9), decode(3, 9), decode(*range(16))
    assert few.calls != many.calls
    assert one.names == few.names == many.names
    assert one.waits == many.waits == 1


def test_the_loop_over_blocks_copies_nothing_from_the_host(decode):
    trace = decode(9)
    first, second = (n for n, name in enumerate(trace.names) if name == "cache.write")
    assert "_to_copy" not in trace.names[first:second]


def training_step(family, precision, dropout, kernels="auto"):
    model, device = tiny_models.build(family), Device("meta", precision, kernels=kernels)
    options = {"tp": 1, "dropout": dropout, "sequence_length": LENGTH}
    with program_for(model, device, **options) as program:
        for number in (1, 2):  # The first step makes the buffers.
            with MetaTrace() as trace:
                program.step(batch_for(model, 1, rows=2, length=LENGTH)[0], number, 1e-2)
    return trace


def holds_all_scores(trace):
    sizes = {shape.numel() for call in trace.calls for shape in call.results} - {0}
    return any(size % LENGTH**2 == 0 for size in sizes)


@pytest.mark.parametrize(
    "family, precision, dropout, forward, backward, count",
    [
        ("llama", "bfloat16", 0.0, "_varlen_attn", "_varlen_attn_backward", 2),
        ("gptj", "float32", 0.0, "attention.attend", "attention.of_keys", 2),
        ("t5", "bfloat16", 0.1, "attention.attend", "attention.of_keys", 8),
    ],
)
def test_training_attends_once_and_holds_nothing_of_length_by_length(
    family, precision, dropout, forward, backward, count
):
    trace = training_step(family, precision, dropout)
    counts = Counter(trace.names)
    assert (counts[forward], counts[backward]) == (count, count)
    assert not holds_all_scores(trace)
    assert trace.waits == 2  # for the loss and the gradient's norm
    assert counts["pointwise.gate"] == counts["pointwise.gate_gradients"] == 2 * (family == "llama")


def test_a_kernel_gets_its_operands_on_the_device_however_small():
    ir = popxl.Ir()
    with ir.main_graph:
        given, result = (make((5,), popxl.float32) for make in (popxl.h2d_stream, popxl.d2h_stream))
        x = popxl.ops.host_load(given)
        popxl.ops.host_store(result, fast.rms_norm(x, x, 1e-5))
    with popxl.Session(ir, fast.Device("meta")) as session, MetaTrace() as trace:
        session.run({given: torch.ones(5).numpy()})
    assert "norms.normalise" in trace.names


def test_without_varlen_attn_our_own_kernel_serves(monkeypatch):
    monkeypatch.setattr(cuda.varlen, "_options", tuple)
    assert "attention.of_keys" in training_step("gptj", "bfloat16", 0.0).names


def test_plain_kernels_launch_nothing_of_ours_and_do_hold_all_scores():
    trace = training_step("gptj", "bfloat16", 0.0, kernels="plain")
    assert holds_all_scores(trace)
    assert not [name for name in trace.names if "." in name or "varlen" in name]


def test_a_cpu_saves_no_output_of_attention_for_a_kernel_that_it_lacks(monkeypatch):
    def stores(backend):
        monkeypatch.setattr(executable, "default_backend", lambda: backend)
        program = program_for(tiny_models.build("gptj"), tp=1)._session._executable.program
        return sum(step.op.name == "remote_store" for step in program.walk())

    meta = executable.backend_for(torch.device("meta"))._replace(capture=None)
    assert stores(executable.default_backend()) == stores(meta) - 1
