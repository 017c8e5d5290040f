"""Write a program as one Python function, with a line for each step on each distinct replica."""

import functools
import traceback
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Tuple

import torch

from ..backends.protocol import Capture
from ..comms.processes import Processes
from ..ir.graph import ProgramError
from ..ir.notices import add_location
from ..ir.state import Grouping
from ..ops import control
from ..ops.collectives import ALL_GATHER, POSITION
from .capture import outer_reads
from .program import Block, Register, Step
from .replicas import Sharing

_FILE = "<popxl_torch program>"
_Wrap = Callable[[Step, Callable[..., Any]], Callable[..., Any]]
_MakeCapture = Callable[[Callable[[], int]], Capture]


def emit(
    program: Block,
    sharing: Sharing,
    resources: Mapping[Tuple[Any, int], Any],
    processes: Processes,
    strict: bool,
    wrap: _Wrap = lambda step, function: function,
    capture: Optional[_MakeCapture] = None,
) -> Callable[[], None]:
    """Return the function. `resources` holds buffers' storage and streams' queues, by replica.

    `wrap` gives what to call in place of a step's function. Without the backend's `capture`, every
    loop runs in Python.
    """
    writer = _Writer(sharing, resources, processes, strict, wrap, capture)
    if strict and processes.count > 1:
        writer.compare_conditions_across_processes(program)
    lines = ["def run():", *_indent(writer.block(program))]
    exec(compile("\n".join(lines), _FILE, "exec"), writer.namespace)
    run = writer.namespace.pop("run")  # or a cycle would keep the weights until a collection
    return functools.partial(_run_located, run, lines, writer.locations)


def _run_located(run: Callable[[], None], lines: List[str], locations: List[str]) -> None:
    """Run, and add the user's line to an error. Each generated line's comment indexes it."""
    try:
        run()
    except (IndexError, ValueError, ProgramError) as error:  # others are the machine's
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == _FILE and "#" in lines[line - 1]:
                add_location(error, locations[int(lines[line - 1].partition("#")[2])])
        raise


def _indent(lines: Sequence[str]) -> List[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def _common_condition(*conditions: torch.Tensor) -> bool:
    choices = {bool(condition) for condition in conditions}
    if len(choices) > 1:
        raise ProgramError(
            "Replicas that share a collective in a conditional take different branches, so they "
            "would wait for each other for ever. Give them one condition, such as the result of "
            "an all-reduce, or move the collective out of the branches."
        )
    return choices.pop()


def _common_across_processes(
    gather: Callable[..., torch.Tensor], *conditions: torch.Tensor
) -> bool:
    return _common_condition(*gather([condition.reshape(1) for condition in conditions]))


class _Writer:
    def __init__(
        self,
        sharing: Sharing,
        resources: Mapping[Tuple[Any, int], Any],
        processes: Processes,
        strict: bool,
        wrap: _Wrap,
        capture: Optional[_MakeCapture],
    ) -> None:
        self._strict, self._wrap, self._capture = strict, wrap, capture
        self._sharing, self._resources, self._processes = sharing, resources, processes
        self._names: Dict[Register, str] = {}
        self._active: Sequence[int] = processes.local  # the replicas that run the current block
        self._deciders: Dict[Tuple[Step, int], str] = {}  # by conditional and party
        self.namespace: Dict[str, Any] = {"common_condition": _common_condition}
        self.locations: List[str] = []

    def compare_conditions_across_processes(self, program: Block) -> None:
        """Make each conditional compare its conditions, which turns a deadlock into an error."""
        for step in program.walk():
            if step.op is control.CONDITIONAL:
                parties = self._sharing.parties(step)
                firsts = sorted(set(parties))
                grouping = Grouping(tuple(map(firsts.index, parties)))
                self._processes.connect(grouping)
                for first in {parties[replica] for replica in self._processes.local}:
                    members = grouping.peers(first)
                    gather = self._processes.collective(ALL_GATHER, members, group=grouping, axis=0)
                    decide = functools.partial(_common_across_processes, gather)
                    self._deciders[step, first] = self._global("common_condition", decide)

    def block(self, block: Block, targets: Sequence[Register] = ()) -> List[str]:
        """Write the block's lines, which end by assigning its results to `targets`."""
        last = {}
        for place, step in enumerate(block.steps):
            last.update(dict.fromkeys([*step.outputs, *step.reads()], place))
        results, kept = set(block.results), set(targets)
        dying: Dict[int, List[Register]] = {}
        for register in block.parameters + [out for step in block.steps for out in step.outputs]:
            if register in last and register not in results:
                dying.setdefault(last[register], []).append(register)
        lines = []
        for place, step in enumerate(block.steps):
            lines += self._step(step) + self._delete(dying.get(place, []))
        lines += self._assign(targets, block.results)
        return lines + self._delete([result for result in block.results if result not in kept])

    def _global(self, kind: str, value: Any) -> str:
        name = f"{kind}_{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _name(self, register: Register, replica: int) -> str:
        if register not in self._names:
            self._names[register] = (
                f"v{len(self._names)}"
                if register.constant is None
                else self._global("constant", register.constant)
            )
        suffix = f"_{self._sharing[register][replica]}" if register.constant is None else ""
        return self._names[register] + suffix

    def _leaders(self, item: Any) -> List[int]:
        return sorted({self._sharing[item][replica] for replica in self._active})

    def _all_names(self, registers: Sequence[Register]) -> str:
        return ", ".join(self._name(r, leader) for r in registers for leader in self._leaders(r))

    def _delete(self, registers: Sequence[Register]) -> List[str]:
        return [f"del {self._all_names(registers)}"] if registers else []

    def _assign(self, targets: Sequence[Register], sources: Sequence[Register]) -> List[str]:
        names = [self._name(s, at) for t, s in zip(targets, sources) for at in self._leaders(t)]
        return [f"{self._all_names(targets)} = {', '.join(names)}"] if targets else []

    def _step(self, step: Step) -> List[str]:
        if step.is_captured and self._capture:
            return self._captured_loop(step, self._capture)
        if step.op is control.REPEAT:
            (body,) = step.bodies
            return [
                *self._assign(body.parameters, step.inputs),
                f"for _ in range({step.attrs['count']}):",
                *_indent(self.block(body, body.parameters)),
                *self._assign(step.outputs, body.parameters),
                *self._delete(body.parameters),
            ]
        if step.op is control.CONDITIONAL:
            return self._conditional(step)
        if step.op.collective:
            return self._collective(step)
        if step.op is control.REMOTE_STORE:
            replicas: Sequence[int] = self._leaders(step.attrs["buffer"])
        elif step.op is control.HOST_STORE:
            replicas = self._active
        else:
            replicas = self._leaders(step.outputs[0])
        lines, comment = [], self._comment(step)
        for replica in replicas:
            outputs = ", ".join(self._name(register, replica) for register in step.outputs)
            lines.append(f"{outputs or '_'} = {self._expression(step, replica)}{comment}")
        return lines

    def _captured_loop(self, step: Step, make_capture: _MakeCapture) -> List[str]:
        """Write a function of all that the loop reads, and a call of it through a `Capture`."""
        (body,), outer = step.bodies, outer_reads(step)
        buffers = {inner.attrs["buffer"] for inner in body.steps if "buffer" in inner.attrs}
        storages = {self._resources[buffer, at] for buffer in buffers for at in self._active}
        capture = make_capture(lambda: sum([storage.moves for storage in storages]))
        starts = zip([*body.parameters, *outer], [*step.inputs, *outer])
        pairs = [(inner, start, at) for inner, start in starts for at in self._leaders(inner)]

        def watch(inner: Step, function: Callable[..., Any]) -> Callable[..., Any]:
            is_recorded = inner.kernel is not None and inner.kernel.capturable
            crosses = inner.op.collective and self._processes.spans(inner.attrs["group"])
            is_watched = is_recorded or crosses or inner.op is control.TRANSFER
            return capture.watch(inner, function) if is_watched else function

        wrap, self._wrap = self._wrap, watch
        lines = _indent(_indent(self.block(body, body.parameters)))
        self._wrap = wrap
        ends = zip(step.outputs, body.parameters)
        results = [self._name(end, at) for output, end in ends for at in self._leaders(output)]
        operands = ", ".join(self._name(start, at) for _, start, at in pairs)
        call = f"{self._global('capture', capture)}(loop, {operands})"
        return [
            f"def loop({', '.join(self._name(inner, at) for inner, _, at in pairs)}):",
            f"    for _ in range({step.attrs['count']}):",
            *lines,
            f"    return [{', '.join(results)}]",
            f"[{self._all_names(step.outputs)}] = {call}",
        ]

    def _comment(self, step: Step) -> str:
        if not step.location:
            return ""
        self.locations.append(step.location)
        return f"  # {len(self.locations) - 1}"

    def _conditional(self, step: Step) -> List[str]:
        """Write a branch for each party of replicas, in an order on which all processes agree."""
        parties, everyone, lines = self._sharing.parties(step), self._active, []
        firsts = sorted({parties[replica] for replica in everyone})
        for first in firsts:
            self._active = [replica for replica in everyone if parties[replica] == first]
            lines += self._branches(step, self._deciders.get((step, first), "common_condition"))
        self._active = everyone
        if len(firsts) == 1 or self._strict or self._processes.count > 1:
            return lines
        # Parties usually agree, and in lockstep they read a shared weight while it is in the cache.
        test = f"if len(set(map(bool, [{self._all_names(step.inputs)}]))) == 1:"
        return [test, *_indent(self._branches(step, "common_condition")), "else:", *_indent(lines)]

    def _branches(self, step: Step, decide: str) -> List[str]:
        then, otherwise = (_indent(self.block(body, step.outputs)) for body in step.bodies)
        test = f"if {decide}({self._all_names(step.inputs)}):{self._comment(step)}"
        return [test, *then, "else:", *otherwise]

    def _collective(self, step: Step) -> List[str]:
        """Write one call for each distinct group, in an order on which all processes agree."""
        (operand,), (output,) = step.inputs, step.outputs
        takers: Dict[Tuple[int, ...], List[str]] = {}
        for leader in self._leaders(output):
            sources = (self._sharing[operand][peer] for peer in step.attrs["group"].peers(leader))
            takers.setdefault(tuple(sources), []).append(self._name(output, leader))
        lines = []
        for members, names in sorted(takers.items()):
            function = self._wrap(step, self._collective_function(step, members))
            local = ", ".join(self._name(operand, m) for m in members if m in self._processes.local)
            lines.append(f"{' = '.join(names)} = {self._global(step.op.name, function)}([{local}])")
        return lines

    def _collective_function(self, step: Step, members: Sequence[int]) -> Callable[..., Any]:
        if step.kernel:  # Only a captured loop gives it one, so the group is in this process.
            return functools.partial(step.run, **step.attrs)
        return self._processes.collective(step.op, members, **step.attrs)

    def _expression(self, step: Step, replica: int) -> str:
        op, attrs = step.op, step.attrs
        operands = ", ".join(self._name(register, replica) for register in step.inputs)
        if op is POSITION:
            position = torch.tensor(attrs["group"].position(replica), dtype=torch.int32)
            return f"{self._global('position', position)}.clone()"
        if op.run is None:
            resource = self._resources[attrs.get("buffer") or attrs["stream"], replica]
            loads = op in (control.REMOTE_LOAD, control.HOST_LOAD)
            function = resource.load if loads else resource.store
        else:
            function = functools.partial(step.run, **attrs) if attrs else step.run
        return f"{self._global(op.name, self._wrap(step, function))}({operands})"
