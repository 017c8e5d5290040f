"""The engine's replicas across the processes of torch.distributed."""

import os

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import tiny_models
import torch
import torch.distributed as dist
from popxl.ops import collectives
from simulated_gpu import treat_cpu_as_gpu
from stepping import program_for, random_batch, reference_steps, train
from test_graph_logic import check_decoding, generation_for
from test_placement import assert_generates_like_transformers

from podtune.device import Device
from popxl_torch import fast
from popxl_torch.engine.runtime import memory

pytestmark = pytest.mark.slow


def check_collectives(rank, count):
    """Six replicas, so that groups lie unevenly across three processes."""
    data = np.random.default_rng(0).integers(-5, 5, size=(6, 4)).astype(np.float32)
    references = {
        "add": lambda x: x.sum(0),
        "mean": lambda x: x.mean(0),
        "min": lambda x: x.min(0),
        "max": lambda x: x.max(0),
        "and": lambda x: x.all(0),
        "or": lambda x: x.any(0),
        "square_add": lambda x: (x**2).sum(0),
    }
    for device in ("ipu_model", fast.Device()):
        os.environ["POPDIST_NUM_TOTAL_REPLICAS"] = "6"
        ir = popxl.Ir("popdist")
        expected = {}
        with ir.main_graph:
            x = popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1))
            for stride, size in ((1, 6), (1, 3), (3, 2), (2, 3), (1, 2)):
                group = ir.replica_grouping(stride, size)
                peers = [data[np.equal(group.assignment, own)] for own in group.assignment]
                for how, reference in references.items():
                    result = collectives.replicated_all_reduce(x, how, group)
                    expected[addons.host_store(result)] = [reference(each) for each in peers]
                result = collectives.replicated_all_gather(x, group=group)
                expected[addons.host_store(result)] = [each.ravel() for each in peers]
        with popxl.Session(ir, device) as session:
            for stream, found in session.run().items():
                np.testing.assert_allclose(
                    found, np.split(np.array(expected[stream]), count)[rank], rtol=1e-6
                )
        np.testing.assert_array_equal(session.get_tensor_data(x), data)


def check_programs(layouts):
    model = tiny_models.build("gpt_neo")
    expected, expected_weights = reference_steps(model, 3)
    for name, tp, dp in layouts:
        with program_for(model, name, tp=tp, dp=dp) as program:
            program.load(model.state_dict().__getitem__)
            results = [program.step(random_batch(n)[0], n, 1e-2)[:2] for n in (1, 2, 3)]
            np.testing.assert_allclose(results, expected, rtol=1e-4)
            torch.testing.assert_close(dict(program.tensors()), expected_weights, atol=1e-4, rtol=0)
            if (tp, dp) == (1, 2):
                # Half of each of the two moments.
                assert moments_held(program) == sum(p.numel() for p in model.parameters())


def check_as_on_gpus(count):
    """What an accelerator runs, with real values: started collectives, and graphs between sums."""
    with pytest.MonkeyPatch.context() as patch:
        recorder, model = treat_cpu_as_gpu(patch), tiny_models.build("gpt_neo")
        expected, weights = reference_steps(model, 2)
        layouts = [{"tp": 1, "dp": 2}, {"tp": 2, "dp": 2}, {"tp": 2, "sequence_parallel": True}]
        for layout in layouts if count == 2 else [{"tp": 2, "dp": 3}]:
            results, found = train(model, 2, **layout)
            np.testing.assert_allclose(results, expected, rtol=1e-4)
            torch.testing.assert_close(found, weights, atol=1e-4, rtol=0)
        program = generation_for(model, tp=count)
        assert check_decoding(program, model) == 4 * 5  # Two sums in each of two blocks.
        recorder.has_failed = dist.get_rank() == 1  # The others need not know.
        assert check_decoding(program, model) == (0 if recorder.has_failed else 6 * 5)


def moments_held(program):
    """Elements of both moments in this process's memory, counted by storage."""
    executable, moments = program._session._executable, program._optimiser.moments.values()
    buffers = {variable._core.buffer for each in moments for variable in each.variables.values()}
    slots = {s for (buffer, _), s in executable._resources.items() if buffer in buffers}
    return sum(t.untyped_storage().nbytes() // 4 for each in slots for t in each._held.values())


def worker(rank, count, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    check_collectives(rank, count)
    check_as_on_gpus(count)
    if count == 2:
        memory._SMALLEST_FILE = 256
        offloaded = Device("cpu", "float32", "disk", str(store.parent))
        check_programs([("cpu", 2, 1), ("cpu", 1, 2), (offloaded, 2, 2), ("ipu_model", 2, 2)])
        for dp in (1, 2):
            assert_generates_like_transformers(
                tiny_models.build("gptj"), Device("cpu", "float32"), dp
            )
    else:
        check_programs([("cpu", 3, 2), ("cpu", 2, 3)])
    dist.destroy_process_group()


@pytest.mark.parametrize("count", [2, 3])
def test_groups_may_span_processes(count, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (count, tmp_path / "store"), nprocs=count)
