"""The logic around CUDA graphs, with stand-ins for the graphs. tests/gpu has the real ones."""

import numpy as np
import pytest
import tiny_models
import torch
from simulated_gpu import Graph, Trace, recorder_on, treat_cpu_as_gpu
from stepping import program_for, reader_of

from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from popxl_torch.engine.backends.cuda import cuda_backend
from popxl_torch.engine.backends.cuda.trial import KernelWarning
from popxl_torch.engine.ops.cache import PAGED_ATTENTION, WRITE_PAGES
from popxl_torch.engine.runtime import executable

pytestmark = pytest.mark.filterwarnings(
    "error::popxl_torch.engine.backends.cuda.trial.KernelWarning"
)
CPU = Device("cpu", "float32")


def generation_for(model, device=CPU, tp=2, **options):
    config = device.model_config(model.config.to_dict(), tp, **options)
    program = GenerationProgram(config, device, slots=2, capacity=32)
    program.load(reader_of(model))
    return program


def check_decoding(program, model, steps=6):
    """The first sequence goes on to a second page. Returns how many graphs decoding replayed."""
    slots, texts = Slots(program), {0: list(range(13)), 1: [9, 8, 7]}
    for slot, text in texts.items():
        slots.prefill(slot, text)
    before = Graph.replays
    found = [slots.extend({0: 20 + step, 1: 40 + step}) for step in range(steps)]
    for slot, text in texts.items():
        tokens = torch.tensor([text + [20 * (slot + 1) + step for step in range(steps)]])
        expected = model(tokens).logits[0, len(text) :].detach()
        np.testing.assert_allclose([each[slot] for each in found], expected, atol=1e-4)
    return Graph.replays - before


def obstacles(program):
    steps = program._session._executable.program.walk()
    return {step.obstacle for step in steps if step.attrs.get("count")}


def test_replays_give_transformers_logits_and_end_when_the_weights_change(monkeypatch):
    treat_cpu_as_gpu(monkeypatch)
    model, other = tiny_models.build("gpt_neo"), tiny_models.build("gpt_neo", seed=1)
    program = generation_for(model)
    # The first of the six steps only runs, and the second records.
    assert check_decoding(program, model) == 4
    program.load(reader_of(other))
    assert check_decoding(program, other) == 4
    with CPU.kernels_used() as used:
        assert check_decoding(program, other) == 6
    assert used == {("cuda_graph", "repeat")}


def test_a_graph_is_dropped_when_an_entry_moves(monkeypatch):
    treat_cpu_as_gpu(monkeypatch)
    model = tiny_models.build("gptj")
    program = generation_for(model, tp=1)
    check_decoding(program, model, steps=4)
    storage = program._session._executable._resources[program._graphs.cache[0]._core, 0]
    old = storage.load(torch.tensor(0))
    storage.store(torch.tensor(0), old.clone())
    assert check_decoding(program, model) == 4


def test_a_recording_shares_its_cublas_workspace_with_nothing(monkeypatch):
    recorder, log = treat_cpu_as_gpu(monkeypatch), []
    begin, end = Graph.capture_begin, Graph.capture_end
    monkeypatch.setattr(recorder, "_clear_workspaces", lambda: log.append("clear"))
    monkeypatch.setattr(recorder.cuda, "empty_cache", lambda: log.append("empty"))
    monkeypatch.setattr(
        Graph, "capture_begin", lambda *a, **k: log.append("begin") or begin(*a, **k)
    )
    monkeypatch.setattr(Graph, "capture_end", lambda graph: log.append("end") or end(graph))
    model = tiny_models.build("gptj")
    assert check_decoding(generation_for(model, tp=1), model) == 4
    assert log == ["clear", "empty", "begin", "end", "clear"] * 2  # for prompts, and decoding


def _refuses(run, operands):
    raise RuntimeError("operation not permitted when stream is capturing\nMore advice.")


def _freezes_lengths(run, operands):
    lengths = operands[5].clone()
    return lambda *given: run(*given[:5], lengths, *given[6:])


def _writes_nothing(run, operands):
    return lambda keys, values, *others: (keys, values)


def _writes_rubbish(run, operands):
    return lambda keys, values, k, *others: run(keys, values, -k, *others)


@pytest.mark.parametrize(
    "op, fault, reason",
    [
        (PAGED_ATTENTION, _refuses, r"RuntimeError: operation not .* capturing\)"),
        (PAGED_ATTENTION, _freezes_lengths, "from the loop's own result"),
        (WRITE_PAGES, _writes_nothing, "from the loop's own result"),
        (WRITE_PAGES, _writes_rubbish, "from the loop's own result"),
    ],
)
def test_a_faulty_graph_warns_once_and_spoils_nothing(monkeypatch, op, fault, reason):
    treat_cpu_as_gpu(monkeypatch, {op: fault})
    model = tiny_models.build("gptj")
    program = generation_for(model, tp=1)
    with pytest.warns(KernelWarning, match=reason) as caught:
        for _ in range(2):  # By then the prompts' loops would be recorded too.
            check_decoding(program, model)
    assert sum(each.category is KernelWarning for each in caught) == 1
    assert Graph.replays <= 1
    assert Graph.capturing is None


@pytest.fixture
def graphs_on_meta(monkeypatch):
    backend = cuda_backend(torch.device("meta"))._replace(capture=recorder_on("meta").capture)
    monkeypatch.setattr(executable, "cuda_backend", lambda device: backend)
    monkeypatch.setattr(Graph, "replays", 0)


@pytest.mark.parametrize("family", ["gpt_neo", "gemma3_text", "t5"])
def test_with_a_gpus_kernels_no_block_needs_the_host(graphs_on_meta, family):
    """The stand-in refuses to record a copy from the host, or a read by it."""
    with Trace() as trace:
        slots = Slots(generation_for(tiny_models.build(family), Device("meta", "bfloat16"), tp=1))
        slots.prefill(0, [1, 2, 3])
        for token in range(4):
            trace.log.clear()
            slots.extend({0: token})
    assert Graph.replays == 2
    assert trace.log.count(("product",)) == 1  # The head's.


def test_what_is_not_captured_says_why(graphs_on_meta):
    model = tiny_models.build("gptj")
    plain, offloaded = Device("meta", "float32", kernels="plain"), Device("meta", "float32", "host")
    [reason] = obstacles(generation_for(model, plain, tp=1))
    assert "not the plain forms" in reason
    assert obstacles(generation_for(model, offloaded, tp=1)) == {"remote buffers are offloaded"}
    [reason] = obstacles(program_for(model, "meta", tp=1))
    assert "only the loops that read a key-value cache" in reason
