"""Where a program runs, in which precision, and how weights reach it."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Callable, Iterable, List, Mapping, Optional, Tuple

import numpy as np
import popart
import popxl
import torch
from popxl.utils import to_numpy
from popxl_addons.patterns import apply_pre_alias_patterns

from modelling import Dropout, ModelConfig
from podtune.errors import InputError

#: Gives the data of one of a variable's groups.
ShardReader = Callable[[int], torch.Tensor]


def _fast() -> ModuleType:
    from popxl_torch import fast  # it cannot be imported beside the SDK

    return fast


@dataclass(frozen=True)
class Device:
    name: str
    precision: str

    @property
    def is_ipu(self) -> bool:
        return self.name.startswith("ipu")

    @property
    def keeps_master_weights(self) -> bool:
        """IPUs round stochastically instead, which preserves small updates on average."""
        return self.precision != "float32" and self.name != "ipu_hw"

    def model_config(
        self, hf_config: Mapping[str, Any], tp: int, dropout: Optional[float] = None
    ) -> ModelConfig:
        """A `dropout` replaces all of the model's own rates."""
        dtype = getattr(_fast() if self.precision == "bfloat16" else popxl, self.precision)
        try:
            config = ModelConfig.from_hf(hf_config, tp, dtype, fused=not self.is_ipu)
        except ValueError as error:
            raise InputError(str(error)) from None
        except (TypeError, ZeroDivisionError) as error:
            raise InputError(
                f"The model's config.json has a value of the wrong kind: {error}"
            ) from None
        return config if dropout is None else replace(config, dropout=Dropout(*[dropout] * 3))

    def new_ir(self, replicas: int) -> popxl.Ir:
        ir = popxl.Ir(replication=replicas)
        ir._pb_ir.getSessionOptions().enableStochasticRounding = self.name == "ipu_hw"
        return ir

    def compile(self, ir: popxl.Ir) -> popxl.Session:
        apply_pre_alias_patterns(ir)
        target = self.name if self.is_ipu else _fast().Device(self.name)
        return popxl.Session(ir, target, weights_to_host_on_exit=False)

    def write(
        self, session: popxl.Session, readers: Iterable[Tuple[popxl.Variable, ShardReader]]
    ) -> None:
        """Fast mode moves one shard at a time. The SDK takes whole arrays, and all at once."""
        if not self.is_ipu:
            for variable, reader in readers:
                _fast().write_variable(session, variable, reader)
            return
        arrays = {}
        for variable, reader in readers:
            groups = range(variable.replica_grouping.num_groups)
            shards = np.stack([to_numpy(reader(group).float(), variable.dtype) for group in groups])
            arrays[variable] = shards.reshape(variable.shape_on_host)
        session.write_variables_data(arrays)

    def read(self, session: popxl.Session, variable: popxl.Variable) -> List[torch.Tensor]:
        """Each group's data, which may change with the next run."""
        if not self.is_ipu:
            return _fast().read_variable(session, variable)
        return list(torch.tensor(session.get_tensor_data(variable)).reshape(-1, *variable.shape))


def choose_device(name: str, precision: str) -> Device:
    """Either may be `auto`."""
    has_sdk = "popxl_torch" not in popart.versionString()
    usable = ["ipu_hw", "ipu_model"] if has_sdk else ["cpu", "ipu_model"]
    name = usable[0] if name == "auto" else name
    if name not in usable:
        reason = {
            "ipu_hw": "needs Graphcore's Poplar SDK, which is not installed",
            "cpu": "is hidden by the Poplar SDK; start podtune with `python -m popxl_torch -m podtune`",
        }.get(name, "is not supported yet")
        raise InputError(f"--device {name} {reason}. These work here: {', '.join(usable)}.")
    if precision == "auto":
        precision = "float16" if name == "ipu_hw" else "float32"
        if name == "cpu" and _fast().has_native_bfloat16():
            precision = "bfloat16"
    device = Device(name, precision)
    if device.is_ipu and precision == "bfloat16":
        raise InputError(f"IPUs have no bfloat16. With --device {name}, use float16 or float32.")
    return device
