"""Each of two ranks on PyTorch's fake process group: what it sends, and what it does meanwhile."""

from types import SimpleNamespace

import pytest
import tiny_models
import torch
import torch.distributed as dist
from simulated_gpu import Trace
from stepping import LENGTH, program_for, random_batch, reader_of
from torch.testing._internal.distributed.fake_pg import FakeStore

from podtune.device import Device

#: Each function's place for the tensor that it sends, and its kind. Some have two names.
FUNCTIONS = {
    "all_reduce": (0, "all_reduce"),
    "all_gather": (1, "all_gather"),
    "all_gather_single": (1, "all_gather"),
    "all_gather_into_tensor": (1, "all_gather"),
    "reduce_scatter_single": (1, "reduce_scatter"),
    "reduce_scatter_tensor": (1, "reduce_scatter"),
}
HIDDEN, LAYERS, TOKENS = 32, 2, 2 * LENGTH
HALF, FULL = torch.bfloat16, torch.float32


@pytest.fixture(params=[0, 1], ids="rank{}".format)
def messages_of(request, monkeypatch):
    """Maps a layout to the device's messages in a training step, with the products they overlap."""
    trace, messages = Trace(), []

    def note(kind, sent, work):
        message = SimpleNamespace(kind=kind, dtype=sent.dtype, size=sent.numel(), overlap=0)
        messages.extend([message] * sent.is_meta)
        start, message.is_awaited = len(trace.log), work is None

        def wait():
            message.overlap, message.is_awaited = trace.log[start:].count(("product",)), True

        return work and SimpleNamespace(wait=wait)

    def spy(function, place, kind):
        return lambda *args, **more: note(kind, args[place], function(*args, **more))

    for name in filter(lambda name: hasattr(dist, name), FUNCTIONS):
        monkeypatch.setattr(dist, name, spy(getattr(dist, name), *FUNCTIONS[name]))
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    dist.init_process_group(
        "cpu:fake,meta:fake", rank=request.param, world_size=2, store=FakeStore()
    )

    def run(kernels="auto", **layout):
        model = tiny_models.build("gptj")
        with program_for(model, Device("meta", "bfloat16", kernels=kernels), **layout) as program:
            program.load(reader_of(model))
            with trace:
                program.step(random_batch(1, rows=2)[0], 1, 1e-2)
        assert all(message.is_awaited for message in messages)
        return messages

    yield run
    dist.destroy_process_group()


def test_tp_sums_half_precision_and_computes_a_weights_gradient_meanwhile(messages_of):
    streams = [each for each in messages_of(tp=2) if each.size == TOKENS * HIDDEN]
    assert {(each.kind, each.dtype) for each in streams} == {("all_reduce", HALF)}
    # The embeddings, the blocks and the head have nothing else to do. Then the blocks, backwards.
    assert [each.overlap for each in streams] == [0] * (LAYERS + 2) + [1] * LAYERS


def test_dp_gathers_weights_and_scatters_gradients_during_products(messages_of):
    messages = messages_of(tp=1, dp=2)
    gathers = [each for each in messages if each.kind == "all_gather"]
    scatters = [each for each in messages if each.kind == "reduce_scatter"]
    assert ({each.dtype for each in gathers}, {each.dtype for each in scatters}) == ({HALF}, {FULL})
    assert max(each.size for each in messages if each.kind == "all_reduce") <= 257  # An odd bias.
    # A block has four matrices. Only the first to be used, and the last to be finished, hide less.
    matrices = [count * HIDDEN * HIDDEN for count in (1, 3, 4)]
    gathered = [each.overlap for each in gathers if 2 * each.size in matrices]
    assert gathered == [0, 1, 2, 3] * LAYERS + [0, 2, 4, 6] * LAYERS
    assert [each.overlap for each in scatters if each.size in matrices] == [6, 4, 2, 0] * LAYERS


def test_sequence_parallelism_overlaps_both_halves_of_a_sum_in_the_backward_pass(messages_of):
    messages = messages_of(tp=2, sequence_parallel=True)
    gathers = [each for each in messages if each.kind == "all_gather"]
    scatters = [each for each in messages if each.kind == "reduce_scatter"]
    assert {(each.dtype, each.size) for each in gathers} == {(HALF, TOKENS // 2 * HIDDEN)}
    assert {(each.dtype, each.size) for each in scatters} == {(HALF, TOKENS * HIDDEN)}
    assert all(each.size < TOKENS * HIDDEN // 2 for each in messages if each.kind == "all_reduce")
    # A block gathers its output's gradient, and meanwhile its input again. The embeddings are last.
    assert [each.overlap for each in gathers[-2 * LAYERS - 1 : -1]] == [0, 3] * LAYERS
    assert [each.overlap for each in scatters[-LAYERS:]] == [1] * LAYERS


def test_the_plain_form_sums_in_float32_and_waits_at_once(messages_of):
    messages = messages_of(kernels="plain", tp=2)
    assert {(each.dtype, each.overlap) for each in messages} == {(FULL, 0)}
