"""What crosses between the host and a GPU when buffers are offloaded, and when."""

import contextlib
import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated_gpu import Trace, treat_cpu_as_gpu
from stepping import program_for, random_batch, reader_of, reference_steps
from test_graph_logic import generation_for
from torch.utils._python_dispatch import TorchDispatchMode

from modelling import LoRA
from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.planning.memory import CACHE, Holders, footprint
from podtune.planning.needs import Room, needs
from podtune.planning.workload import Shape, Workload
from popxl_torch import fast
from popxl_torch.engine.runtime.conveyor import Conveyor
from popxl_torch.engine.runtime.executable import Target
from popxl_torch.engine.runtime.memory import HOST, BufferLocation

LAYERS = 4
BLOCK = 2 * (12 * 32 * 32 + 7 * 32)  # The bytes of a block's weights.
SMALL = 32  # Bytes: a step's tokens and tables are no larger, and no weight is as small.


def decoding_step(family="gptj", offload="host", **options):
    """Return the program, and the log of a step, less the copies of its tokens and tables."""
    model = tiny_models.build(family, num_hidden_layers=LAYERS)
    program = generation_for(model, Device("meta", "bfloat16", offload, **options), tp=1)
    with Trace() as trace:
        slots = Slots(program)
        slots.prefill(0, [1, 2, 3])
        trace.log.clear()
        slots.extend({0: 4})
    return program, [each for each in trace.log if each == ("product",) or each[1] > SMALL]


def sizes(log, *directions):
    return [each[1] for each in log if each[0] in directions]


@pytest.mark.parametrize("family, offload", [("gptj", "host"), ("gptj", "disk"), ("bart", "host")])
def test_the_cache_stays_on_the_device_and_only_logits_come_down(family, offload, tmp_path):
    program, log = decoding_step(family, offload, scratch_dir=str(tmp_path))
    assert sizes(log, "down") == [257 * 4]
    cache = program._graphs.cache
    assert not {2 * math.prod(each.tensor_shape) for each in cache} & {*sizes(log, "up", "ahead")}


def test_decoding_fetches_each_weight_once_and_a_block_ahead():
    program, log = decoding_step()
    weights = program._graphs.weights.variables.values()
    assert sorted(sizes(log, "up", "ahead")) == sorted(2 * math.prod(v.shape) for v in weights)
    assert sizes(log, "up") == [2 * 257 * 32]  # Only the embeddings, which come first.
    assert all(each[2] for each in log if each[0] in ("up", "ahead"))
    products = [place for place, each in enumerate(log) if each == ("product",)]
    for block, first_product in enumerate(products[: 4 * (LAYERS - 1) : 4]):
        assert sum(sizes(log[:first_product], "ahead")) == (block + 2) * BLOCK


def test_the_plain_form_copies_each_weight_when_it_is_needed():
    _, log = decoding_step(kernels="plain")
    assert not sizes(log, "ahead")
    assert sum(each[1] for each in log if each[::2] == ("up", False)) > LAYERS * BLOCK


def test_training_blocks_only_for_its_results_and_fetches_most_ahead():
    model = tiny_models.build("gptj", num_hidden_layers=LAYERS)
    device = Device("meta", "bfloat16", "host")
    program = program_for(model, device, tp=1, micro_batches_per_pass=2)
    program.load(reader_of(model))
    with Trace() as trace:
        for number in (1, 2, 3):
            trace.log.clear()
            program.step(random_batch(1, rows=4)[0], number, 1e-2)
    blocking = [each for each in trace.log if each[0] == "down" and not each[2]]
    assert sizes(blocking, "down") == [4, 4]  # The loss and the norm.
    assert sum(sizes(trace.log, "ahead")) > 10 * sum(sizes(trace.log, "up"))


@pytest.mark.parametrize(
    "command, precision, options",
    [
        ("generate", "bfloat16", {}),
        ("finetune", "bfloat16", {}),
        ("finetune", "float32", {}),
        ("finetune", "bfloat16", {"lora": LoRA(1, 2)}),
    ],
)
def test_the_plan_agrees(command, precision, options):
    model, device = tiny_models.build("gptj"), Device("meta", precision, "host")
    if command == "generate":
        program = generation_for(model, device, tp=1)
    else:
        program = program_for(model, device, tp=1, **options)
    sizes = {"batch_size": 2, "sequence_length": 32, "max_context": 32, "offload": "host"}
    sizes.update(micro_batch_size=2, micro_batches_per_pass=1)
    work = Workload(Shape(program.config), command, "cuda", precision, 1, 1, **sizes)
    planned, (gpu, host, *_) = footprint(work, Holders()), needs(work, Room())
    assert planned.ahead == program._session._executable._conveyor._room
    assert gpu.parts["loaded"] == planned.loaded + planned.ahead
    assert CACHE not in host.parts
    if command == "generate":
        cache = program._graphs.cache
        assert gpu.parts[CACHE] == sum(2 * math.prod(b.tensor_shape) * b.entries for b in cache)


def test_training_through_the_conveyor_equals_transformers(monkeypatch):
    treat_cpu_as_gpu(monkeypatch)
    target = fast.Device()
    target.target = Target(False, HOST, BufferLocation(HOST))
    monkeypatch.setattr(Device, "_target", lambda self: target)
    model = tiny_models.build("gpt_neo")
    expected, weights = reference_steps(model, 3)
    with program_for(model, dp=2, micro_batch_size=1, micro_batches_per_pass=2) as program:
        program.load(reader_of(model))
        results = [program.step(random_batch(n)[0], n, 1e-2)[:2] for n in (1, 2, 3)]
        assert program._session._executable._conveyor._runs
        torch.testing.assert_close(dict(program.tensors()), weights, atol=1e-4, rtol=0)
    np.testing.assert_allclose(results, expected, rtol=1e-4)


class LazyStream:
    """It does its work as late as it may: when another stream, or the host, waits for it."""

    def __init__(self):
        self.work, self.done = [], 0

    def finish(self, count):
        while self.done < count:
            self.done += 1
            self.work[self.done - 1]()

    def record_event(self):
        return functools.partial(self.finish, len(self.work))

    def wait_event(self, event):
        self.work.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class LazyCopies(TorchDispatchMode):
    """Stands for `torch.cuda`, and queues each copy on the current stream."""

    def __init__(self):
        super().__init__()
        self.main = self.current = LazyStream()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.copy_.default:
            return func(*args, **kwargs or {})
        self.current.work.append(lambda: args[0].copy_(args[1]))
        return args[0]

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main


ACCESSES = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2, max_size=12)


@given(ACCESSES, st.lists(ACCESSES, min_size=1, max_size=3), st.integers(0, 5))
def test_any_order_of_loads_and_stores_is_right_however_late_copies_run(start, ends, ahead):
    conveyor, copies = Conveyor(HOST, 4 * ahead), LazyCopies()
    conveyor._api, conveyor._stream = copies, LazyStream()
    entries, values = [torch.tensor(float(-n)) for n in range(4)], [0, -1, -2, -3]
    seen = SimpleNamespace(found=[], expected=[])
    with copies:
        for end in 3 * ends:  # Runs that begin alike, so that guesses go wrong.
            conveyor.start_run()
            for entry, is_store in start + end:
                if is_store:
                    values[entry] = len(copies.main.work) + 1
                    conveyor.store(entries[entry], torch.tensor(float(values[entry])))
                else:
                    seen.found.append(torch.empty(()).copy_(conveyor.load(entries[entry])))
                    seen.expected.append(values[entry])
                assert sum(each.tensor is not None for each in conveyor._expected) <= ahead
    copies.main.finish(len(copies.main.work))
    assert ([*map(float, seen.found)], [*map(float, entries)]) == (seen.expected, values)
