"""Programs that a lenient runtime would run, but that would fail on an IPU.

Each is its own corrected twin when `right` is true. A message must name each line marked `# <-`.
"""

import contextlib
import functools
import re
import warnings
from typing import List, NamedTuple

import numpy as np
import popxl
from core_programs import program, random, store
from popart import popart_exception
from popxl import TensorByRef, in_sequence, ops
from popxl.ops import collectives
from popxl.transforms import autodiff

from popxl_torch.engine.ir.notices import PortabilityWarning
from popxl_torch.fast import bfloat16


class Pitfall(NamedTuple):
    run: object
    error: type
    advice: re.Pattern


PITFALLS = {}


def pitfall(error, advice):
    def register(run):
        PITFALLS[run.__name__] = Pitfall(run, error, re.compile(advice))

    return register


@contextlib.contextmanager
def running(replicas=1):
    """Gives a matrix in an unordered main graph, and at the end runs the program."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph:
        yield popxl.variable(random(2, 3))
    with popxl.Session(ir, "ipu_model") as session:
        session.run()


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def only_if(condition, context):
    return context if condition else contextlib.nullcontext()


@pitfall(popart_exception, r"^Inplacing ambiguity detected\..*in_sequence")
def unordered_read_and_write(right):
    with running() as x, only_if(right, in_sequence()):
        x += 1  # <-
        store(x.flatten_() * 2)  # <-


@pitfall(popart_exception, "one popxl.in_sequence")
def separate_sequences(right):
    with running() as x, only_if(right, in_sequence()):
        with in_sequence():
            ops.relu_(x)  # <-
        with in_sequence():
            ops.negate(x)  # <-


@pitfall(popart_exception, "in_sequence")
def overlapping_slices(right):
    with running() as x:
        ops.relu_(ops.slice_(x, 0, 1))  # <-
        ops.negate(ops.slice_(x, 1 if right else 0))  # <-


@pitfall(popart_exception, "the tensor that the write returns")
def write_through_a_concatenation(right):
    with running() as x:
        y = popxl.variable(random(1, 3))
        written = ops.relu_(ops.concat_([x, y]))  # <-
        ops.negate(written if right else y)  # <-


@pitfall(PortabilityWarning, "stream.*in_sequence")
def unordered_stores_to_a_stream(right):
    with running() as x, only_if(right, in_sequence()):
        stream = popxl.d2h_stream(x.shape, x.dtype)
        ops.host_store(stream, x)  # <-
        ops.host_store(stream, -x)  # <-


@pitfall(PortabilityWarning, "remote buffer.*in_sequence")
def unordered_use_of_one_entry(right):
    with running() as x:
        buffer = popxl.remote_buffer(x.shape, x.dtype, 2)
        ops.remote_store(buffer, 1, x)  # <-
        ops.remote_load(buffer, 0 if right else 1)  # <-


@pitfall(PortabilityWarning, "remote buffer.*in_sequence")
def unordered_transfers_in_calls(right):
    with running() as x, only_if(right, in_sequence()):
        buffer, row = popxl.remote_buffer(x.shape, x.dtype, 2), popxl.constant(1)
        ops.call(graph_of(lambda i, t: ops.remote_store(buffer, i, t), row, x), row, x)  # <-
        ops.call(graph_of(lambda i: ops.remote_load(buffer, i), row), row)  # <-


@pitfall(PortabilityWarning, "TensorByRef")
def update_of_an_input_by_value(right):
    def update(t: TensorByRef if right else popxl.Tensor):
        t += 1  # <-

    with running() as x:
        ops.call(graph_of(update, x), -x)  # <-


@pitfall(PortabilityWarning, "TensorByRef")
def update_that_a_loop_may_forget(right):
    def body(total, count: TensorByRef if right else popxl.Tensor):
        return total + ops.add_(count, popxl.constant(1.0))  # <-

    with running() as x:
        ops.repeat(graph_of(body, x, x), 2, x, -x)  # <-


@pitfall(PortabilityWarning, "from __future__ import annotations")
def annotation_as_text(right):
    def update(t: TensorByRef if right else "TensorByRef"):
        t += 1

    with running() as x:
        ops.call(popxl.gir().create_graph(update, x), x)  # <-


@pitfall(ValueError, "inputs")
def captured_tensor(right):
    def double(t):
        return t + (t if right else x)  # <-

    with running() as x:
        ops.call(graph_of(double, x), x)


@pitfall(ValueError, "inputs")
def tensors_in_a_dict(right):
    def negate(tensors):
        return -tensors[0]  # <-

    with running() as x:
        ops.call(graph_of(negate, [x] if right else {0: x}), x)


@pitfall(ValueError, "an input instead")
def variable_in_a_subgraph(right):
    def scale(t, factor):
        return t * (factor if right else popxl.variable(2.0))  # <-

    with running() as x:
        ops.call(graph_of(scale, x, x), x, x)


@pitfall(TypeError, "the function itself")
def traced_partial(right):
    with running() as x:
        function = ops.softmax if right else functools.partial(ops.softmax, axis=1)
        ops.call(popxl.gir().create_graph(function, x, axis=1), x)  # <-


def _expression(name, error, advice, wrong, corrected):
    """Registers a pitfall that is one expression of a matrix `x`."""

    def run(right):
        with running() as x:
            eval(corrected if right else wrong, globals(), {"x": x})

    PITFALLS[name] = Pitfall(run, error, re.compile(f"(?s)(?=.*<string>:1).*{advice}"))


for row in [
    ("mixed_dtypes", popart_exception, "cast", "x + popxl.constant(1)", "x + popxl.constant(1.0)"),
    ("integer_power", popart_exception, "constant", "x**2", "x**2.0"),
    ("float64", popart_exception, "float32", "ops.cast(x, popxl.float64)", "ops.cast(x, x.dtype)"),
    (
        "mixed_product",
        popart_exception,
        "cast",
        "x @ ops.cast(x.T, popxl.half)",
        "ops.cast(x, popxl.half) @ ops.cast(x.T, popxl.half)",
    ),
    ("last_row", ValueError, "Write 1", "x[-1]", "x[1]"),
    ("ellipsis", TypeError, "colon", "x[..., 0]", "x[:, 0]"),
    ("new_axis", TypeError, "reshape", "x[None]", "x.reshape((1, 2, 3))"),
    ("comparison", TypeError, "greater", "x < x", "ops.greater(x, x)"),
    ("inner_softmax", PortabilityWarning, "transpose", "ops.softmax(x, 0)", "ops.softmax(x.T, 1)"),
    (
        "layer_norm_of_a_batch",
        PortabilityWarning,
        "reshape",
        "ops.layer_norm(ops.init((2, 3, 3), x.dtype), x[0], x[1])",
        "ops.layer_norm(ops.init((6, 3), x.dtype), x[0], x[1])",
    ),
]:
    _expression(*row)


@pitfall(popart_exception, "float32 or float16")
def brain_floats(right):
    with running() as x:
        ops.cast(x, popxl.float16 if right else bfloat16)  # <-


@pitfall(popart_exception, "contains a modifying op.*underscore")
def gradient_of_a_write(right):
    def model(t):
        return (ops.relu if right else ops.relu_)(-t)  # <-

    with running() as x:
        autodiff(graph_of(model, -x))


@pitfall(PortabilityWarning, "without the underscore")
def gradient_through_a_view(right):
    def model(t):
        return t.flatten() + (t.flatten() if right else t.flatten_())  # <-

    with running() as x:
        autodiff(graph_of(model, -x))


@pitfall(PortabilityWarning, "ops.call")
def gradient_through_a_loop(right):
    def model(t):
        (y,) = ops.call(body, t) if right else ops.repeat(body, 1, t)  # <-
        return t + y

    with running() as x:
        body = graph_of(ops.tanh, x)
        autodiff(graph_of(model, -x))


@pitfall(popart_exception, "grads_required")
def gradient_of_indices(right):
    with running() as x:
        graph = graph_of(ops.gather, -x, popxl.constant([0]))
        autodiff(graph, grads_required=graph.inputs[:1] if right else None)  # <-


@pitfall(ValueError, "popxl.constant")
def array_as_an_argument(right):
    with running() as x:
        data = random(2, 3)
        ops.call(graph_of(ops.negate, x), popxl.constant(data) if right else data)  # <-


@pitfall(popart_exception, "their own spec")
def shard_for_a_plain_input(right):
    with running(2) as x:
        shard = collectives.replica_sharded_slice(x)
        ops.call(graph_of(ops.negate, shard if right else x[0]), shard)  # <-


@pitfall(popart_exception, "identity")
def one_tensor_twice_in_a_loop(right):
    with running() as x:
        ops.repeat(graph_of(ops.add, x, x), 2, x, ops.identity(x) if right else x)  # <-


@pitfall(ValueError, "ipu_copy")
def operands_on_two_ipus(right):
    with running() as x:
        y = -x
        with popxl.ipu(1):
            z = ops.init(x.shape, x.dtype)
            ops.add(ops.ipu_copy(y, 1) if right else y, z)  # <-


@pitfall(ValueError, "io_tile_copy")
def operands_on_two_tile_sets(right):
    with running() as x:
        popxl.gir()._pb_ir.getSessionOptions().numIOTiles = 32
        with popxl.io_tiles():
            y = ops.init(x.shape, x.dtype)
        ops.add(ops.io_tile_copy(y) if right else y, -x)  # <-


def _echo():
    with program() as ir:
        source, unused = (popxl.h2d_stream([3], popxl.float32) for _ in range(2))
        store(ops.host_load(source))
    return popxl.Session(ir, "ipu_model"), source, unused


@pitfall(ValueError, "left out when its size is 1")
def stream_axis_of_size_one(right):
    session, source, _ = _echo()
    with session:
        session.run({source: random(3) if right else random(1, 3)})  # <-


@pitfall(popart_exception, r"astype\('float32'\)")
def stream_of_another_dtype(right):
    session, source, _ = _echo()
    with session:
        session.run({source: np.ones(3, np.float32 if right else np.float16)})  # <-


@pitfall(ValueError, "leave it out")
def stream_that_is_never_loaded(right):
    session, source, unused = _echo()
    with session:
        session.run(dict.fromkeys([source] if right else [source, unused], random(3)))  # <-


@pitfall(ValueError, "with session:")
def run_while_detached(right):
    session, source, _ = _echo()
    with only_if(right, session):
        session.run({source: random(3)})  # <-


@pitfall(ValueError, r"data\[0\]")
def group_axis_of_size_one(right):
    with program() as ir:
        store(w := popxl.variable(random(3)))
    popxl.Session(ir).write_variable_data(w, random(3) if right else random(1, 3))  # <-


@pitfall(IndexError, "more entries")
def offset_beyond_a_buffer(right):
    with running() as x:
        buffer = popxl.remote_buffer(x.shape, x.dtype, 3 if right else 2)
        store(ops.remote_load(buffer, popxl.variable(2)))  # <-


@pitfall(PortabilityWarning, "weights_to_host")
def write_without_a_download(right):
    with program() as ir:
        count, rate = popxl.variable(0), popxl.variable(1)
        count += rate
    with popxl.Session(ir) as session:
        session.run()
        if right:
            session.weights_to_host()
        session.write_variable_data(rate, 2)  # <-


@pitfall(popart_exception, "Use it in the program")
def variable_that_no_op_uses(right):
    with program() as ir:
        spare = popxl.variable(1.0)  # <-
        store(spare if right else popxl.variable(2.0))
    popxl.Session(ir).get_tensor_data(spare)


@pitfall(ValueError, "stream")
def variable_of_bytes(right):
    with program() as ir:
        store(w := popxl.variable(1, popxl.int32 if right else popxl.int8))
    popxl.Session(ir).get_tensor_data(w)  # <-


@pitfall(PortabilityWarning, "replicated_all_gather")
def element_of_a_shard(right):
    with running(2) as x:
        shard = collectives.replica_sharded_slice(x)
        store((collectives.replicated_all_gather(shard) if right else shard)[0])  # <-


@pitfall(PortabilityWarning, "replicated_all_gather")
def mask_on_a_shard(right):
    with running(2) as x:
        ops.mul(collectives.replica_sharded_slice(x), popxl.constant([1.0, right, 1.0]))  # <-


@pitfall(ValueError, "remote_variable")
def shards_of_one_replica(right):
    with running(2 if right else 1):
        _, shard = popxl.replica_sharded_variable(random(4))  # <-
        ops.negate(shard)


@pitfall(popart_exception, "one condition")
def collective_that_some_replicas_skip(right):
    with running(2) as x:
        apart = popxl.gir().replica_grouping(group_size=1)
        flag = popxl.variable([True, right], replica_grouping=apart)
        branches = graph_of(collectives.replicated_all_reduce, x), graph_of(ops.negate, x)
        store(*ops.conditional(flag, *branches, [x], [x]))  # <-


@pitfall(ValueError, "ipu_model")
def replicas_on_the_cpu_device(right):
    with program(2) as ir:
        store(popxl.variable(1))
    popxl.Session(ir, "ipu_model" if right else "cpu")  # <-


@pitfall(ValueError, "ipu_model")
def two_ipus_on_the_cpu_device(right):
    with program() as ir, popxl.ipu(1):
        store(popxl.variable(1))
    popxl.Session(ir, "ipu_model" if right else "cpu")  # <-


@pitfall(RuntimeError, "Session last")
def change_after_a_session(right):
    with program() as ir:
        store(x := popxl.variable(1))
    if not right:
        popxl.Session(ir)
    with ir.main_graph:
        ops.negate(x)  # <-


def _storing(value):
    """A branch that sends its input to the host, and returns a number."""

    def branch(t):
        store(t)
        return ops.init((), popxl.int32) + value

    return branch


@pitfall(PortabilityWarning, "drops it.*host_store")
def conditional_with_unused_outputs(right):
    with running() as x:
        branches = graph_of(_storing(0), x), graph_of(_storing(1), x)
        (taken,) = ops.conditional(popxl.constant(True), *branches, [x], [x])  # <-
        store(taken) if right else ops.negate(taken)


@pitfall(PortabilityWarning, "drops it")
def conditional_without_outputs(right):
    with running() as x:
        popxl.gir()._pb_ir.getSessionOptions().aliasZeroCopy = not right
        branches = [graph_of(lambda t: [store(t)][1:], x) for _ in range(2)]
        ops.conditional(popxl.constant(True), *branches, [x], [x])  # <-


@pitfall(PortabilityWarning, "through every conditional")
def nested_conditional_that_passes_nothing_out(right):
    def outer(t):
        branches = graph_of(_storing(0), t), graph_of(_storing(1), t)
        (taken,) = ops.conditional(popxl.constant(True), *branches, [t], [t])  # <-
        return taken if right else ops.init((), popxl.int32)

    with running() as x:
        branches = graph_of(outer, x), graph_of(_storing(2), x)
        store(*ops.conditional(popxl.constant(True), *branches, [x], [x]))


@pitfall(PortabilityWarning, "drops it")
def call_whose_only_effects_lie_in_a_conditional(right):
    def callee(t):
        branches = graph_of(_storing(0), t), graph_of(_storing(1), t)
        return ops.conditional(popxl.constant(True), *branches, [t], [t])  # <-

    with running() as x:
        (taken,) = ops.call(graph_of(callee, x), x)
        store(taken if right else x)


@pitfall(PortabilityWarning, "drops it")
def loop_that_carries_a_conditionals_result_to_nobody(right):
    def body(earlier, t):
        store(earlier if right else t)
        branches = graph_of(_storing(0), t), graph_of(_storing(1), t)
        return ops.conditional(popxl.constant(True), *branches, [t], [t])  # <-

    with running() as x:
        ops.repeat(graph_of(body, popxl.constant(0), x), 2, popxl.constant(0), x)


@pitfall(PortabilityWarning, "drops it")
def conditional_whose_result_is_added_to_a_temporary(right):
    with running() as x:
        branches = graph_of(_storing(0), x), graph_of(_storing(1), x)
        (taken,) = ops.conditional(popxl.constant(True), *branches, [x], [x])  # <-
        ops.add_(popxl.variable(0) if right else ops.init((), popxl.int32), taken)


@pitfall(PortabilityWarning, r"typing.*\*ts: popxl.TensorByRef")
def list_by_reference(right):
    def listed(ts: List[TensorByRef]):
        ops.relu_(ts[0])

    def starred(*ts: TensorByRef):
        ops.relu_(ts[0])

    with running() as x:
        ir = popxl.gir()
        ops.call(ir.create_graph(starred, x) if right else ir.create_graph(listed, [x]), x)  # <-


@pitfall(PortabilityWarning, "no gradient.*slice it")
def split_with_an_unused_piece(right):
    def first_row(t):
        return ops.slice(t, 0, 1) if right else ops.split(t, 2)[0]  # <-

    with running() as x:
        autodiff(graph_of(first_row, x))
        store(x)


@pitfall(PortabilityWarning, "each instance.*POPDIST_NUM_TOTAL_REPLICAS")
def replication_factor_under_poprun(right):
    ir = popxl.Ir(replication=1 if right else "popdist")
    ir.replication_factor = ir.replication_factor  # <-


@pitfall(PortabilityWarning, "cannot run 6 replicas.*Use 4 or 8")
def replicas_that_do_not_divide_a_power_of_two(right):
    with program(4 if right else 6) as ir:
        store(popxl.variable(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PortabilityWarning)  # The suite lets this one pass.
        popxl.Session(ir, "ipu_hw")  # <-


@pitfall(PortabilityWarning, "does not notice.*in_sequence")
def unordered_calls_that_update_a_variable(right):
    def update(t: TensorByRef):
        t += 1

    with running() as x, only_if(right, in_sequence()):
        graph = graph_of(update, x)
        ops.call(graph, x)  # <-
        ops.call(graph, x)  # <-


@pitfall(popart_exception, "^Inplacing ambiguity")
def unordered_calls_that_return_what_they_update(right):
    def update(t: TensorByRef):
        return ops.relu_(t)

    with running() as x, only_if(right, in_sequence()):
        graph = graph_of(update, x)
        ops.call(graph, x)  # <-
        ops.call(graph, x)  # <-


@pitfall(PortabilityWarning, "drift apart.*Slice it over all its 2 holders")
def copies_of_a_variable_rounded_at_random(right):
    with running(2), in_sequence():
        popxl.gir()._pb_ir.getSessionOptions().enableStochasticRounding = True
        data = random(4).astype(np.float16)
        weight = popxl.replica_sharded_variable(data)[1] if right else popxl.variable(data)
        ops.var_updates.accumulate_(weight, weight * 0.001)  # <-


@pitfall(PortabilityWarning, "drift apart.*all-reduce")
def remote_copies_rounded_at_random(right):
    with running(2), in_sequence():
        popxl.gir()._pb_ir.getSessionOptions().enableStochasticRounding = True
        buffer = popxl.remote_buffer((4,), popxl.float16)
        popxl.remote_variable(np.ones(4, np.float16), buffer)  # <-
        weight = ops.remote_load(buffer, 0)
        weight += 0.001
        agreed = collectives.replicated_all_reduce(weight, "mean")
        ops.remote_store(buffer, 0, agreed if right else weight)  # <-


@pitfall(PortabilityWarning, "copies all its 4.0 GiB.*memmap")
def large_broadcast_variable(right):
    size = 8 if right else 2**30
    with program() as ir:
        buffer = popxl.remote_buffer((size,), popxl.float32)
        popxl.remote_variable(np.broadcast_to(np.float32(0), size), buffer)  # <-
        store(popxl.constant(1))
    popxl.Session(ir, "ipu_hw")


@pitfall(PortabilityWarning, "uploads all variables.*before entering")
def one_write_for_each_variable(right):
    with program() as ir:
        first, second = popxl.variable(1), popxl.variable(2)
        store(first + second)
    session = popxl.Session(ir, "ipu_model")
    with only_if(not right, session):
        session.write_variable_data(first, 3)
        session.write_variable_data(second, 4)  # <-


@pitfall(PortabilityWarning, "discards it")
def write_to_an_unused_variable(right):
    with program() as ir:
        used, unused = popxl.variable(1), popxl.variable(2)
        store(used)
    popxl.Session(ir, "ipu_model").write_variable_data(used if right else unused, 3)  # <-


@pitfall(PortabilityWarning, "not int16")
def collective_of_an_undeclared_dtype(right):
    with running(2) as x:
        small = ops.cast(x, popxl.int32 if right else popxl.int16)
        store(collectives.replicated_all_reduce(small))  # <-


@pitfall(PortabilityWarning, "numIOTiles")
def io_tiles_that_were_not_reserved(right):
    with running(), popxl.io_tiles():
        popxl.gir()._pb_ir.getSessionOptions().numIOTiles = 32 * right
        store(ops.init((2,), popxl.float32))  # <-
