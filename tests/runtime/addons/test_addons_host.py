"""Streams, seeds and the helpers that work on host data."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import program, run, store
from popxl_addons import utils
from popxl_addons.array_munging import tensor_parallel_output

X = np.arange(24).reshape(4, 6)


def test_streams_by_attribute_name_and_position():
    with program():
        streams = addons.InputStreams(words=((2,), popxl.int32), mask=((3,), popxl.float16))
    assert streams.mask is streams["mask"] is streams[1] is streams[1:][0]
    assert [(s.tensor_id, s.shape) for s in streams] == [("words", (2,)), ("mask", (3,))]
    assert addons.InputStreams.from_streams([streams.mask]).mask is streams.mask
    assert not hasattr(streams, "labels")


def test_host_load_converts_torch_data(device):
    with program() as ir:
        data, stream, t = addons.host_load(torch.tensor([1.5, 2.5]), popxl.float16, "x")
        streams = store(t + t)
    assert (data.dtype, stream.tensor_id) == (np.float16, "x_stream")
    assert run(ir, device, streams, {stream: data})[0].tolist() == [3, 5]


def test_each_replica_has_a_seed_that_persists(device):
    with program(2) as ir:
        variable, seed = addons.seed_variable(7)
        (stream,) = store(seed)
        seed += 1
    expected = popxl.create_seeds(7, replicas=2)
    with popxl.Session(ir, device) as session:
        for k in range(2):
            assert np.array_equal(session.run()[stream], expected + k)
    assert np.array_equal(session.get_tensor_data(variable), expected + 2)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unshard_inverts_shard(axis):
    shards = addons.shard(X, 2, axis)
    assert np.array_equal(shards[1], np.split(X, 2, axis)[1])
    assert np.array_equal(addons.unshard(shards, axis), X)
    assert np.array_equal(addons.unshard_arrays([shards[:1], shards[1:]], axis), X)


def test_two_axis_shards_have_the_first_split_outermost():
    shards = addons.shard2D(X, 3, 2, 1, 0)
    assert np.array_equal(shards[1], X[2:, :2])
    assert np.array_equal(addons.split2D(X, 3, 2, 1, 0)[2][0], X[:2, 4:])
    assert np.array_equal(addons.unshard2D(shards, 3, 2, 1, 0), X)


def test_repeating_padding_and_squeezing():
    x = np.array([1, 2])
    assert addons.repeat(x, 2, 1).tolist() == [[1, 1], [2, 2]]
    assert addons.repeat_axis(x, 2).tolist() == [1, 2, 1, 2]
    assert addons.repeat_shard(x, 2, 2, 0).tolist() == [[1], [2], [1], [2]]
    assert addons.repeat_shard(x, 2, 2, 0, "strided").tolist() == [[1], [1], [2], [2]]
    assert addons.pad_axis(x, 3, -1, 9).tolist() == [1, 2, 9]
    assert addons.squeeze_safe(np.zeros((1, 2, 1)), [0, 1]).shape == (2, 1)
    assert addons.handle_negative_axis(X, -1) == 1
    with pytest.raises(IndexError):
        addons.handle_negative_axis(X, 2)


def test_tensor_parallel_data_round_trip():
    fed = addons.tensor_parallel_input(X, 2, 4, lambda x, k: x - 100 * k)
    assert np.array_equal(fed[1], [X[2], X[2] - 100, X[3], X[3] - 100])
    assert np.array_equal(tensor_parallel_output(fed, 2, 2, 4, (6,)), X)
    assert np.array_equal(tensor_parallel_output(fed, 2, 2, 4, (6,), False)[:, 1], X - 100)
    assert addons.tensor_parallel_input(X[:1], 1, 1).shape == (6,)
    with pytest.raises(ValueError, match="must divide"):
        addons.tensor_parallel_input(X, 3, 4)


@pytest.mark.parametrize("data", [np.zeros(3, np.float32), np.zeros(2, np.float64)])
def test_weights_dict_checks_shape_and_dtype(data):
    with program():
        w = popxl.variable(np.zeros(2, np.float32), name="w")
    with pytest.raises(ValueError, match=r"w needs float32 data of shape \(2,\)"):
        addons.WeightsDict({w: data})


def test_timer_logs_start_and_duration(caplog):
    with caplog.at_level(logging.INFO), addons.timer("Compiling"):
        assert caplog.messages == ["Compiling started"]
    assert caplog.messages[1].startswith("Compiling took")


def test_ordered_dict_by_position():
    assert addons.OrderedDict(b=1, a=2).idx(-1) == 2


@pytest.mark.parametrize("proportions", [[], [0.2, 1.5], [0]])
def test_memory_proportions_are_checked(proportions):
    ir = popxl.Ir()
    addons.set_graph_available_memory_proportion_by_ipu(ir.main_graph, [0.2, 1])
    with pytest.raises(ValueError, match="proportions"):
        addons.set_available_memory_proportion_by_ipu(ir, proportions)


def test_the_seed_is_shared_within_a_group_and_its_handle_is_the_hosts(device):
    with program(4) as ir:
        variable, seed = addons.seed_variable(7, ir.replica_grouping(group_size=2))
        streams = store(seed)
        with pytest.raises(ValueError, match="handle"):
            variable + 1
    assert (variable.name, variable.shape_on_host) == ("random_seed", (2, 2))
    assert np.array_equal(
        run(ir, device, streams)[0], popxl.create_seeds(7, replicas=2).repeat(2, 0)
    )


def test_unequal_shards_and_shorter_padding_are_refused():
    for bad in (lambda: addons.shard(X, 4, 1), lambda: addons.pad_axis(X, 3, 0)):
        with pytest.raises(ValueError):
            bad()


def test_timer_reports_to_an_active_run(monkeypatch):
    summary = {}
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(summary=summary)))
    with addons.timer("Loading"), addons.timer("Private", log_to_wandb=False):
        pass
    assert list(summary) == ["Loading_mins"]


def test_small_helpers():
    assert utils.suffix_graph_name("Linear_subgraph(12)", "grad") == "Linear_grad"
    assert utils.duplicate_items("abcabda") == ["a", "b"]
    assert utils.overrides(bool, int, "__repr__") and not utils.overrides(True, int, "__add__")
    with utils.null_context() as nothing:
        assert nothing is None


def test_git_commit_is_that_of_the_folder_in_which_the_program_started(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True)

    monkeypatch.setattr(addons, "_STARTING_FOLDER", tmp_path)
    git("init", "--quiet")
    for has_commit in (False, True):
        monkeypatch.setitem(vars(addons), "GIT_COMMIT", "to be restored")
        del addons.GIT_COMMIT
        if has_commit:
            git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message", "Start")
        found = addons.GIT_COMMIT
        assert found == (git("rev-parse", "HEAD")[:7] if has_commit else None)


def test_functions_hide_their_modules_as_attributes():
    from popxl_addons.seed_variable import seed_variable
    from popxl_addons.transforms.autodiff import autodiff

    assert addons.seed_variable is seed_variable and addons.transforms.autodiff is autodiff
    assert all(hasattr(addons, name) for name in addons.__all__)
    assert not any(hasattr(addons, name) for name in ("load_remote", "tensor_parallel_output"))
