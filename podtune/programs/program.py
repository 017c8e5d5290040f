"""What the host does with either program: attach it, load its weights and run it."""

import functools
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence, Tuple, TypeVar

import numpy as np
import popxl
import torch

from modelling import GPTJLMHeadModelTP, ModelConfig
from podtune.device import Device, ShardReader

_Self = TypeVar("_Self", bound="Program")


class Program:
    """A context manager. Making one takes no memory for weights."""

    def __init__(
        self,
        config: ModelConfig,
        device: Device,
        ir: popxl.Ir,
        copies: Mapping[str, Sequence[popxl.Variable]],
    ) -> None:
        """`copies` lists the variables that start as each of the model's parameters."""
        self.config, self._device, self._copies = config, device, copies
        self._parameters = GPTJLMHeadModelTP(config).parameters()
        self._session = device.compile(ir)
        self._idle = {
            stream: np.zeros(self._session._full_input_shape(stream.shape), stream.dtype.as_numpy())
            for stream in self._session.expected_inputs()
        }

    def __enter__(self: _Self) -> _Self:
        self._session.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._session.__exit__(*exception)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Fill the weights from a checkpoint, asking for one tensor at a time by its name there."""

        def readers() -> Iterator[Tuple[popxl.Variable, ShardReader]]:
            for name, parameter in self._parameters.items():
                stored = self.config.family.stored(name)
                whole = stored.assemble([read(piece) for piece in stored.names])
                for variable in self._copies[name]:
                    yield variable, functools.partial(parameter.shard, whole)

        self._device.write(self._session, readers())

    def _run(self, inputs: Mapping[popxl.HostToDeviceStream, Any]) -> Dict[Any, np.ndarray]:
        """Give every replica the same inputs, and return the first one's outputs.

        An input is one transfer, or all of them. An output is its first transfer.
        """
        ir = self._session.ir
        counts = (ir.num_host_transfers, ir.instance_replication_factor)
        arrays = dict(self._idle)
        for stream, data in inputs.items():
            rows = np.asarray(data, stream.dtype.as_numpy()).reshape((-1, 1, *stream.shape))
            arrays[stream] = np.broadcast_to(rows, counts + stream.shape).reshape(
                arrays[stream].shape
            )
        outputs = self._session.run(arrays)
        return {s: array.reshape(counts + s.shape)[0, 0] for s, array in outputs.items()}
