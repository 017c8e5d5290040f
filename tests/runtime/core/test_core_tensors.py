"""Dtypes, host data, and what a tensor and the ops say about themselves."""

import importlib
import pickle

import numpy as np
import popxl
import pytest
import torch
from core_programs import evaluate, program, random, spec
from popart import popart_exception
from popxl import dtypes, ops
from popxl.transforms import autodiff
from popxl.utils import table_to_string, to_numpy

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"


@pytest.mark.parametrize("name", [*NAMES.split(), "complex128"])
def test_a_dtype_agrees_with_numpy_and_pytorch(name):
    dtype, kind = getattr(popxl, name), np.dtype(name).kind
    assert dtype.name == name and dtype.as_numpy() is np.dtype(name).type
    flags = dtype.is_int, dtype.is_floating_point, dtype.is_complex, dtype.is_signed
    assert flags == (kind in "iu", kind == "f", kind == "c", kind in "ifc")
    spellings = [name, dtype, np.dtype(name), dtype.as_numpy(), np.zeros(1, name)]
    if name in ("uint16", "uint32", "uint64"):
        with pytest.raises(TypeError):
            dtype.as_torch()
    else:
        assert dtype.as_torch() is getattr(torch, name)
        spellings += [dtype.as_torch(), torch.zeros(1, dtype=dtype.as_torch())]
    assert {popxl.dtype.as_dtype(spelling) for spelling in spellings} == {dtype}
    assert pickle.loads(pickle.dumps(dtype)) is dtype


def test_other_names_of_dtypes():
    assert (popxl.half, popxl.float, popxl.double) == (popxl.float16, popxl.float32, popxl.float64)
    assert list(map(popxl.dtype.as_dtype, (float, bool))) == [popxl.float32, popxl.bool]
    assert not hasattr(popxl, "bfloat16") and not hasattr(dtypes, "bfloat16")
    for unknown in ("bfloat16", torch.bfloat16, "text", int, str, None, 1.5):
        with pytest.raises(ValueError):
            popxl.dtype.as_dtype(unknown)


@pytest.mark.parametrize("dtype", [popxl.float8_143, popxl.float8_152])
def test_float8_has_only_a_name(dtype):
    assert popxl.dtype.from_name(dtype.name) is dtype
    with program():
        for refused in (dtype.as_torch, lambda: ops.cast(popxl.constant(1.0), dtype)):
            with pytest.raises(TypeError):
                refused()
        for absent in (lambda: popxl.variable(1.0, dtype), lambda: ops.init((), dtype)):
            with pytest.raises(NotImplementedError):
                absent()


@pytest.mark.parametrize(
    "data, options, expected",
    [
        (0, {}, np.int32),
        (0.5, {}, np.float32),
        ([True, False], {}, np.bool_),
        (np.arange(3, dtype=np.uint64), {}, np.uint32),
        (np.arange(6.0).reshape(2, 3).T, {}, np.float32),
        (np.arange(3), {"downcast": False}, np.int64),
        (np.arange(3, dtype=np.int8), {}, np.int8),
        (torch.ones(2, 3, requires_grad=True).T, {"dtype": popxl.float16}, np.float16),
        ([1, 2], {"dtype": popxl.float64}, np.float64),
    ],
)
def test_host_data_is_narrowed_unless_told_otherwise(data, options, expected):
    array = to_numpy(data, **options)
    assert array.dtype == expected and array.flags.c_contiguous
    assert array.tolist() == (data.tolist() if hasattr(data, "tolist") else data)
    with program():
        for make in (popxl.constant, popxl.variable):
            tensor = make(data, **options)
            assert (tensor.shape, tensor.dtype.as_numpy()) == (array.shape, expected)


def test_host_data_is_copied_unless_it_is_a_memmap(tmp_path):
    array = random(2, 3)
    assert not np.shares_memory(to_numpy(array), array) and to_numpy(array, copy=False) is array
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=(2, 3))
    assert to_numpy(mapped) is mapped
    for convert in (lambda: to_numpy(mapped, popxl.float16), lambda: to_numpy(mapped.T)):
        with pytest.raises(ValueError):
            convert()


def test_a_table_has_aligned_columns():
    rows = [["name", "n"], ["a", 100]]
    assert table_to_string(rows).splitlines() == ["name | n  ", "----------", "a    | 100"]
    assert table_to_string(rows, ",", header=False) == "name,n  \na   ,100"


def test_a_tensor_describes_itself():
    with program() as ir, popxl.name_scope("a"):
        x = popxl.variable(random(2, 3, 4), name="x")
        graph = ir.create_graph(lambda t: ops.identity(t, "y"), x)
        twin = ops.identity(x, "x")
    (y,) = graph.outputs
    assert (x.name, x.id, x.scope, x.ir) == ("a/x", "a/x", "", ir) and twin.name[:6] == "a/x__t"
    assert (y.name, y.id, y.scope) == ("a/y", f"{graph.name}/a/y", graph.name)
    assert (x.shape, x.rank, x.nelms, x.meta_shape, len(x)) == ((2, 3, 4), 3, 24, (), 2)
    assert (x.strides(), x.strides((5, 2))) == ((12, 4, 1), (2, 1))
    assert dict(x.spec) == {"shape": (2, 3, 4), "dtype": popxl.float32, "meta_shape": ()}
    assert {x.spec, y.spec} == {spec(2, 3, 4)} and x.spec.to_tuple()[1] is popxl.float32
    assert (x == x, x == twin, x == 1, len({x, twin, x})) == (True, False, False, 2)


def test_adding_in_place_keeps_the_tensor_and_other_assignments_rebind():
    with program():
        x = original = popxl.variable(1.0)
        x += 1
        assert x is original
        x *= 2
        assert x is not original


def test_a_variable_is_out_of_sync_from_a_run_to_a_download(device):
    with program() as ir:
        x = popxl.variable(1.0)
        x += 1
    with popxl.Session(ir, device) as session:
        states = [x.in_sync_with_ipu]
        for action in (session.run, session.weights_to_host):
            action()
            states.append(x.in_sync_with_ipu)
    assert states == [True, False, True]


def test_copies_move_between_ipus_and_tile_sets():
    with program():
        x = popxl.variable(1.0)
        assert x.tile_set == "Undefined"
        with popxl.ipu(1):
            y = -x
        io = ops.io_tile_copy(y)
        moved = [y, io, ops.io_tile_copy(io), ops.ipu_copy(y, 2), x.copy_to_ipu(3, 1)]
        assert [t.ipu for t in moved] == [1, 1, 1, 2, 3]
        assert [t.tile_set for t in moved[:3]] == ["Compute", "IO", "Compute"]
        assert [t.ipu for t in ops.collectives.all_reduce(moved[2:])] == [1, 2, 3]
        for misplaced in (
            lambda: ops.ipu_copy(y, 2, source=0),
            lambda: ops.collectives.all_reduce([y, y]),
            lambda: ops.collectives.all_reduce([y, moved[3]], [1, 3]),
            lambda: ops.collectives.all_reduce([y, popxl.variable(1.0)]),
            lambda: popxl.variable(1.0).ipu,
        ):
            with pytest.raises(ValueError):
                misplaced()


def test_shards_keep_their_meta_shape_through_elementwise_ops():
    with program(2):
        handle, shard = popxl.replica_sharded_variable(random(2, 3))
        other = ops.collectives.replica_sharded_slice(popxl.variable(random(3, 2)))
        plain, buffer = (
            ops.init((3,), popxl.float32),
            popxl.replica_sharded_buffer((2, 3), shard.dtype),
        )
        results = [
            ops.cast(plain + ops.exp(shard) * 2, popxl.float16),
            ops.where(ops.greater(shard, plain), plain, plain),
            ops.scaled_add(plain, shard),
            ops.var_updates.adam_updater(shard, shard, shard, weight_decay=0.1),
            ops.remote_load_(buffer, 0, plain),
        ]
        assert {t.meta_shape for t in results} == {(2, 3)} and ops.sum(shard).meta_shape == ()
        assert handle.location_info.isSharded() and not plain.location_info.isRemote()
        for combine in (ops.add, ops.scaled_add_, ops.var_updates.accumulate_):
            with pytest.raises(popart_exception, match="different shapes"):
                combine(shard, other)


@pytest.mark.parametrize("add", [ops.add_, ops.scaled_add_, ops.var_updates.accumulate_])
def test_a_plain_tensor_can_take_a_shard_in_place(add, device):
    with program(2) as ir:
        shard = ops.collectives.replica_sharded_slice(popxl.variable([[1.0, 1.0], [1.0, 1.0]]))
        total = ops.init(shard.shape, shard.dtype)
        add(add(total, shard), shard)
        assert evaluate(ir, device, total)[0].tolist() == [[2, 2], [2, 2]]


def test_printing_happens_on_every_execution(device, capsys):
    def body(t):
        options = {"float_format": "fixed", "digits": 1, "separator": ",", "open_bracket": "("}
        ops.print_tensor(
            popxl.constant(np.arange(9)), "unused", summarise_threshold=4, edge_items=1
        )
        return ops.print_tensor(t, "t", print_gradient=True, **options) * 2

    with program() as ir:
        x = popxl.variable([1.0, 2.0])
        graph = ir.create_graph(body, x)
        ops.repeat(graph, 2, x)
        evaluate(ir, device, *ops.call(autodiff(graph).graph, x))
    unused = "unused: [0 ... 8]"
    expected = [unused, "t: (1.0,2.0]", unused, "t: (2.0,4.0]", "t_gradient: (2.0,4.0]"]
    assert capsys.readouterr().err.splitlines() == expected


@pytest.mark.parametrize(
    "module, name",
    [
        ("ops.add", "add_"),
        ("ops.argminmax", "argmin"),
        ("ops.call", "CallSiteInfo"),
        ("ops.clip", "clamp"),
        ("ops.conv", "conv"),
        ("ops.identity", "identity"),
        ("ops.identity", "rename"),
        ("ops.pool", "max_pool"),
        ("ops.collectives.replicated_reduce_scatter", "replicated_slice"),
        ("ops.var_updates.accumulate", "accumulator_zero_"),
        ("transforms.merge_exchange", "io_tile_exchange"),
        ("tensor", "remote_variable"),
    ],
)
def test_names_import_from_the_sdks_modules(module, name):
    package = importlib.import_module(f"popxl.{module}".rpartition(".")[0])
    member = getattr(importlib.import_module(f"popxl.{module}"), name)
    assert member is getattr(package, name) and member.__name__ == name


def test_an_op_hides_its_module_and_names_its_graph():
    importlib.import_module("popxl.ops.relu")
    assert popxl.Ir().create_graph(ops.relu, spec()).name == "relu_subgraph(0)"


def test_names_that_are_left_out_fail_only_when_used():
    from popxl.fp8_utils import host_pow2scale_cast_to_fp8
    from popxl.ops.conv import conv_transpose

    for absent in (
        conv_transpose,
        ops.roi_align,
        ops.matmul_pow2scaled,
        host_pow2scale_cast_to_fp8,
    ):
        with pytest.raises(NotImplementedError, match="needs Graphcore's SDK"):
            absent(None, None)


def test_the_helpers_that_the_sdk_exposes():
    with program():
        t = ops.init((2, 6), popxl.float32)
        assert ops.reshape_handle_negative_axis(t, (3, -1)) == (3, 4)
        needed = map(ops.var_updates.weight_decay_is_required, (None, 0.0, 0.1, t))
        assert list(needed) == [False, False, True, True]
    assert ops.process_args([1, 2], step=[1, -1]) == ([1, 2], [None, None], [1, -1], [0, 1])
    assert ops.multiply_tuple((2, 3, 4)) == 24
    assert ops.collectives.to_collective_op("mul") == ops.collectives.to_collective_op("mean")
