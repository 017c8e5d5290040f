"""Pipeline parallelism: stages that each work on another micro-batch at the same time."""

import contextlib
import operator
from typing import Dict, Iterator, Optional

import numpy as np
import popxl
from popxl import ops
from popxl.context import get_current_context
from popxl.ops.call import CallSiteInfo
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons.transforms._pipeline_cycles import replace_with_cycles
from popxl_addons.transforms._pipeline_stages import Stages, Turn, phase_of

from popxl_torch.engine.ir.graph import Node


@contextlib.contextmanager
def pipelined_execution(steps: int) -> Iterator["_Pipeline"]:
    """Run the block, which describes one micro-batch, as a pipeline over `steps` of them.

    In cycle c, stage s works on micro-batch c - s. A tensor reaches the next stage by
    `copy_to_ipu`, and any later one by a stash. Tensors from outside are shared by reference,
    and those made inside do not exist afterwards.
    """
    steps, graph = operator.index(steps), popxl.gcg()
    pipeline, start = _Pipeline(graph), len(graph._core.nodes)
    hook = graph.register_op_created_hook(pipeline._assign)
    try:
        with get_current_context()._outside_sequence():
            yield pipeline
    finally:
        graph.remove_op_created_hook(hook)
    stages = Stages(
        graph._core, {node: pipeline._turns[node] for node in graph._core.nodes[start:]}
    )
    stages.check(steps)
    replace_with_cycles(graph, stages, steps)


class _Pipeline:
    """Assigns ops to stages, and keeps tensors for later stages."""

    def __init__(self, graph: popxl.Graph) -> None:
        self._graph = graph
        self._stage: Optional[int] = None
        self._turns: Dict[Node, Turn] = {}

    @contextlib.contextmanager
    def stage(self, i: int) -> Iterator[None]:
        """Put the ops made inside in stage `i`. It chooses no IPU: add `popxl.ipu` for that."""
        outer, self._stage = self._stage, operator.index(i)
        try:
            yield
        finally:
            self._stage = outer

    def stash_and_restore_tensor(
        self, t: popxl.Tensor, from_stage: Optional[int] = None
    ) -> popxl.Tensor:
        """The value that `t` had when `from_stage` worked on the current stage's micro-batch.

        By default that is the stage that made `t`. A scalar comes back with the shape (1,).
        """
        to_stage = self._current_stage("A stash")
        from_stage = self._stage_of(t) if from_stage is None else from_stage
        if from_stage is None:
            raise RuntimeError(f"No stage made {t!r}, so say which one stashes it in from_stage.")
        if to_stage <= from_stage:
            raise TypeError(
                f"A stash from stage {from_stage} is restored in a later stage, not in {to_stage}."
            )
        if self._graph is not self._graph.main_graph:
            raise ValueError("A stash is a variable, so its pipeline must be in the main graph.")

        entries = to_stage - from_stage + 1
        ring = popxl.variable(np.zeros((entries, *t.shape), np.uint8), t.dtype, f"{t.name}_stash")
        written, read = (
            popxl.variable(0, popxl.uint32, f"{t.name}_{role}_counter")
            for role in ("stash", "restore")
        )
        with self.stage(from_stage):
            ops.dynamic_update_(ring, written, t.reshape((1, *t.shape)), [0], [1], True)
            ops.increment_mod_(written, 1, entries)
        entry = ops.dynamic_slice(ring, read, [0], [1], True)
        ops.increment_mod_(read, 1, entries)
        return entry.reshape(t.shape or (1,))

    def stash_and_restore_activations(
        self, call_info: CallSiteInfo, grad_info: GradGraphInfo
    ) -> Dict[popxl.Tensor, popxl.Tensor]:
        """`grad_info.inputs_dict(call_info)`, for the current stage's micro-batch."""
        to_stage, turn = self._current_stage("A stash"), self._turns.get(call_info._node)
        if turn is None:
            raise RuntimeError(f"This call of {call_info.called_graph.name} is in no stage.")
        saved = grad_info.inputs_dict(call_info)
        if turn.stage == to_stage:
            return saved
        restored = {
            t: self.stash_and_restore_tensor(t, turn.stage).reshape(t.shape)
            for t in dict.fromkeys(saved.values())
            if self._stage_of(t) is not None
        }
        return {grad_input: restored.get(t, t) for grad_input, t in saved.items()}

    def _assign(self, node: Node) -> None:
        if self._stage is None:
            self._graph._core.nodes.remove(node)
        self._turns[node] = Turn(self._current_stage(node.op.name), phase_of(node))

    def _current_stage(self, what: str) -> int:
        if self._stage is None:
            raise RuntimeError(f"{what} is in no stage. Make it inside `with pipeline.stage(i):`.")
        return self._stage

    def _stage_of(self, t: popxl.Tensor) -> Optional[int]:
        # Searched each time, since autodiff gives existing calls further outputs.
        makers = (turn.stage for node, turn in self._turns.items() if t._value in node.outputs)
        return next(makers, None)
