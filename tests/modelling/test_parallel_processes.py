"""The split layers, and whole models with sequence parallelism, across processes."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import popxl
import pytest
import torch
import torch.distributed as dist
from parallel_cases import (
    CASES,
    assert_matches_its_twin,
    assert_sparse_step_matches,
    from_every_replica,
    new_ir,
    run,
)

from popxl_torch import fast

pytestmark = pytest.mark.slow


def steps_of(session):
    return Counter(step.op.name for step in session._executable.program.walk())


def check_layers():
    for name in CASES:
        for tp, device in ((2, "ipu_model"), (2, fast.Device()), (4, fast.Device())):
            assert_matches_its_twin(name, tp, device)
    for tp, copies in ((2, 1), (1, 2), (4, 2)):
        assert_sparse_step_matches(tp, fast.Device(), copies, sequence_parallel=True)


def check_uneven_groups():
    """Six replicas, so that a group may lie in one process, or unequally in two."""
    for name in ("model-1", "model-2", "side_by_side-0", "row-7", "column-11"):
        for tp, stride in ((6, 1), (3, 1), (3, 2), (2, 1)):
            assert_matches_its_twin(name, tp, fast.Device(), 6 // tp, stride)


def check_what_the_compiler_makes():
    unfused, fused = (
        steps_of(assert_matches_its_twin(f"model-{n}", 2, fast.Device())) for n in (1, 2)
    )
    # Forwards, the embedding and two blocks. Backwards, the head and two blocks.
    assert unfused["reduce_scatter"] == fused["reduce_scatter"] == 6
    assert unfused["product_as_gathered"] == 0
    assert unfused["replicated_all_reduce_TP"] < 7  # for the 14 whole parameters
    assert fused["product_as_gathered"] == 3 + 2
    assert unfused["matmul"] - fused["matmul"] == 2 * (3 + 2)


def check_half_precision_is_summed_wide(count):
    """Two ones would each be lost beside 2048."""
    data = np.zeros((2 * count, 7), np.float16)
    data[0], data[1], data[-1] = 2048, 1, 1
    ir = new_ir(len(data))
    with ir.main_graph:
        x = popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1))
        stream = from_every_replica(popxl.ops.collectives.replicated_reduce_scatter(x))
    found, session = run(ir, fast.Device())
    assert steps_of(session)["reduce_scatter"] == 1
    flat = found[stream].ravel()
    assert flat.tolist() == [2050] * 7 + [0] * (len(flat) - 7)


def check_whole_models():
    sys.path.append(str(Path(__file__).parents[1] / "app" / "programs"))
    import stepping
    import tiny_models

    from podtune.data.batches import Batch
    from podtune.device import Device
    from podtune.programs.training import TrainingProgram

    device = Device("cpu", "float32")
    for family, tp, rows, length, options in (
        ("gptj", 2, 1, 23, {}),  # the tokens do not divide
        ("gpt_neo", 4, 2, 24, {"recompute": True, "micro_batches_per_pass": 2}),
        ("bart", 2, 3, 23, {}),
    ):
        model, results = tiny_models.build(family), []
        batches = {n: stepping.batch_for(model, n)[0] for n in (1, 2)}
        for n, batch in batches.items():
            batches[n] = Batch(*(None if field is None else field[:, :length] for field in batch))
        for shared_out, fused in ((False, False), (True, False), (True, True)):
            config = device.model_config(model.config.to_dict(), tp, 0.0)
            execution = replace(
                config.execution, sequence_parallel=shared_out, fuse_sequence_parallel=fused
            )
            config = replace(config, execution=execution)
            sizes = {"micro_batch_size": rows, "sequence_length": length, **options}
            with TrainingProgram(config, device, stepping.SETTINGS, seed=0, **sizes) as program:
                program.load(stepping.reader_of(model), "frozen")
                program.load(stepping.reader_of(model))
                results.append([program.step(batch, n, 1e-2)[:2] for n, batch in batches.items()])
                steps = steps_of(program._session)
            assert bool(steps["reduce_scatter"]) == shared_out
            assert bool(steps["product_as_gathered"]) == fused
        np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-4, err_msg=family)


def worker(rank, count, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    check_uneven_groups()
    check_half_precision_is_summed_wide(count)
    if count == 2:
        check_layers()
        check_what_the_compiler_makes()
        check_whole_models()
    dist.destroy_process_group()


@pytest.mark.parametrize("count", [2, 3])
def test_split_layers_across_processes(count, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (count, tmp_path / "store"), nprocs=count)
