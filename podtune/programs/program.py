"""The host's side of every program: load its weights, attach it and run a branch."""

import functools
import math
from dataclasses import replace
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence, Tuple, TypeVar

import numpy as np
import popdist
import popxl
import torch
from popxl.streams import HostToDeviceStream
from popxl.tensor import Variable

from modelling import GPTJLMHeadModelTP, ModelConfig
from modelling.tensors import read_parameters
from podtune.device import Device, ShardReader
from podtune.errors import InputError, RunError
from podtune.programs.control import Switch
from podtune.programs.replicas import Replicas

_Self = TypeVar("_Self", bound="Program")


class Program:
    """A context manager. Making one takes no memory for weights.

    It attaches at its first run, so the weights that were loaded by then are uploaded once.
    Where there are several processes, all make the same calls, and all get the same results.
    """

    def __init__(
        self,
        config: ModelConfig,
        device: Device,
        session: popxl.Session,
        switch: Switch,
        copies_head: bool = False,
    ) -> None:
        """Wrap a compiled session. With `copies_head`, a tied head has a weight of its own."""
        as_held = replace(config, tied_head=False) if copies_head else config
        self._parameters = GPTJLMHeadModelTP(as_held).parameters()
        self.config, self._device, self._replicas = config, device, Replicas(config)
        self._session, self._switch, ir = session, switch, session.ir
        local = ir.instance_replication_factor
        first = popdist.getInstanceIndex() * local if local < ir.replication_factor else 0
        self._local_copies = np.arange(first, first + local) // self._replicas.tp
        self._idle = {
            stream: np.zeros(self._session._full_input_shape(stream.shape), stream.dtype.as_numpy())
            for stream in self._session.expected_inputs()
        }

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._session.is_attached:
            self._session.__exit__(*exception)

    def _write(
        self, read: Callable[[str], torch.Tensor], copies: Mapping[str, Sequence[Variable]]
    ) -> None:
        """Fill the variables that `copies` lists for each parameter, from a checkpoint."""
        # The largest first, or the copies made on their way would come on top of all the others.
        order = sorted(copies, key=lambda name: -math.prod(self._parameters[name].shape))
        parameters = {name: self._parameters[name] for name in order}

        def readers() -> Iterator[Tuple[Variable, ShardReader]]:
            for name, whole in read_parameters(self.config, parameters, read):
                for variable in copies[name]:
                    yield variable, functools.partial(parameters[name].shard, whole)
                del whole  # or its file's pages would stay while the next is read

        try:
            self._device.write(self._session, readers())
        except FloatingPointError as error:
            raise InputError(f"{error} Use --quantize none.") from None

    def _run(self, mode: int, inputs: Mapping[HostToDeviceStream, Any]) -> Dict[Any, np.ndarray]:
        """Run one branch. Each input broadcasts to (transfers, dp, ...).

        Outputs are equal on every replica.
        """
        session, switch = self._session, self._switch
        if not session.is_attached:
            session.__enter__()
        counts = (session.ir.num_host_transfers, session.ir.instance_replication_factor)
        arrays = dict(self._idle)
        for stream, data in {**inputs, switch.mode: mode}.items():
            given = np.asarray(data, stream.dtype.as_numpy())
            by_copy = np.broadcast_to(given, (counts[0], self._replicas.dp, *stream.shape))
            local = np.ascontiguousarray(by_copy[:, self._local_copies])
            arrays[stream] = local.reshape(arrays[stream].shape)
        outputs = session.create_host_outputs()
        outputs[switch.receipt].fill(-1)  # Fresh memory may still hold an earlier receipt.
        session.run_with_outputs(arrays, outputs)
        if set(outputs[switch.receipt].reshape(counts)[0].tolist()) != {mode}:
            raise RunError(
                f"{self._device.name} finished without running branch {int(mode)} of the program, "
                "so there is no result. This is a fault in podtune or in the SDK, not in your job."
            )
        return {s: array.reshape(counts + s.shape)[0, 0] for s, array in outputs.items()}
