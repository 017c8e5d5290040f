"""Where a program runs, in which precision, and how weights reach it."""

import functools
import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterable, List, Mapping, Optional, Set, Tuple

import numpy as np
import popart
import popdist
import popxl
import torch
from popxl.tensor import Variable
from popxl.utils import to_numpy
from popxl_addons import set_available_memory_proportion_by_ipu
from popxl_addons.patterns import apply_pre_alias_patterns

from modelling import Dropout, ModelConfig
from podtune.errors import InputError
from podtune.place import find_place

_TRAINING_IO_TILES = 128

#: Gives the data of one of a variable's groups.
ShardReader = Callable[[int], torch.Tensor]


def _fast() -> ModuleType:
    from popxl_torch import fast  # it cannot be imported beside the SDK

    return fast


QUANTIZED_BITS = {"none": 0, "int8": 8, "int4": 4}


@dataclass(frozen=True)
class Device:
    name: str
    precision: str
    offload: str = "none"
    scratch_dir: Optional[str] = None
    half_partials: bool = False
    remote_code_load: bool = False
    kernels: str = "auto"

    @property
    def is_ipu(self) -> bool:
        return self.name.startswith("ipu")

    @property
    def rounds_stochastically(self) -> bool:
        """In training, where it preserves small updates on average without master weights."""
        return self.name == "ipu_hw"

    @property
    def keeps_master_weights(self) -> bool:
        return self.precision != "float32" and not self.rounds_stochastically

    def with_offload(self, offload: str, scratch_dir: Optional[str]) -> "Device":
        device = replace(self, offload=offload, scratch_dir=scratch_dir)
        device.require_possible()
        if offload == "disk":
            _require_writable(scratch_root(scratch_dir))
        return device

    def require_possible(self) -> None:
        """Raise for a precision or an offload that no device of this kind has."""
        if self.is_ipu and self.precision == "bfloat16":
            raise InputError(
                f"IPUs have no bfloat16. With --device {self.name}, use float16 or float32."
            )
        if self.is_ipu and self.offload == "disk":
            raise InputError(
                f"--offload disk is for cpu and cuda. {self.name} keeps its buffers in memory."
            )

    def suited_to(self, hf_config: Mapping[str, Any], is_auto: bool) -> "Device":
        """Avoid float16 for a model that it cannot hold, or raise if the user asked for it."""
        family = self.model_config(hf_config, 1, dropout=0.0).family
        if self.precision != "float16" or not family.overflows_float16:
            return self
        if is_auto:
            return replace(self, precision="float32")
        raise InputError(
            f"The activations of a {family.name} overflow float16. "
            f"Give --precision {'float32' if self.is_ipu else 'bfloat16 or float32'}."
        )

    def model_config(
        self,
        hf_config: Mapping[str, Any],
        tp: int,
        dropout: Optional[float] = None,
        dp: int = 1,
        attention_serialisation: int = 1,
        sequence_parallel: bool = False,
        quantize: str = "none",
    ) -> ModelConfig:
        """Translate a config.json for this device. `dropout` replaces the model's own rates."""
        dtype = getattr(_fast() if self.precision == "bfloat16" else popxl, self.precision)
        try:
            config = ModelConfig.from_hf(hf_config, tp, dtype, fused=not self.is_ipu)
            config = replace(config, weight_bits=QUANTIZED_BITS[quantize])
        except ValueError as error:
            raise InputError(str(error)) from None
        except (TypeError, ZeroDivisionError) as error:
            raise InputError(
                f"The model's config.json has a value of the wrong kind: {error}"
            ) from None
        execution = replace(
            config.execution,
            data_parallel=dp,
            attention_serialisation=attention_serialisation,
            sequence_parallel=sequence_parallel and tp > 1,
            remote_code_load=self.remote_code_load,
        )
        config = replace(config, execution=execution)
        if dropout is None and config.dropout.layer:
            raise InputError(
                "The model's config sets encoder_layerdrop or decoder_layerdrop, but podtune does "
                f"not drop whole layers. To train without that, give --dropout "
                f"{config.dropout.residual:g}."
            )
        if dropout is None:
            return config
        # Only the encoder-decoders have dropout after the activation.
        return replace(config, dropout=Dropout(*[dropout] * (4 if config.encoder else 3)))

    def new_ir(self, replicas: int, training: bool = False) -> popxl.Ir:
        """Make an empty Ir, whose replicas the job's processes share."""
        is_launched = popdist.isPopdistEnvSet()
        if is_launched and not has_sdk():  # Only poprun says how many replicas there are.
            os.environ["POPDIST_NUM_TOTAL_REPLICAS"] = str(replicas)
        ir = popxl.Ir(replication="popdist" if is_launched else replicas)
        if ir.replication_factor != replicas:
            raise InputError(
                f"poprun has {ir.replication_factor} replicas, but tp x dp is {replicas}."
            )
        options = ir._pb_ir.getSessionOptions()
        if training and self.name == "ipu_hw":
            options.enableStochasticRounding, options.numIOTiles = True, _TRAINING_IO_TILES
        if self.half_partials and self.precision == "float16":
            options.partialsTypeMatMuls = "half"
        options.engineOptions["target.syncReplicasIndependently"] = "true"
        return ir

    def compile(self, ir: popxl.Ir, training: bool = False) -> popxl.Session:
        # The share of a tile that a matmul may take for itself. Training has less to spare.
        set_available_memory_proportion_by_ipu(ir, [0.2 if training else 0.4])
        apply_pre_alias_patterns(ir)
        return popxl.Session(ir, self._target(), weights_to_host_on_exit=False)

    def kernels_used(self) -> ContextManager[Set[Tuple[str, str]]]:
        """Collect the (kernel, op) pairs that run, in programs built in a `with` block."""
        return nullcontext(set()) if self.is_ipu else _fast().kernels_used()

    def _target(self) -> Any:
        if self.is_ipu:
            return self.name
        place = self.name
        if place == "cuda":
            place += f":{find_place().gpu(torch.cuda.device_count())}"
        folder = scratch_root(self.scratch_dir) if self.offload == "disk" else None
        return _fast().Device(place, self.offload, folder, self.kernels)

    def write(
        self, session: popxl.Session, readers: Iterable[Tuple[Variable, ShardReader]]
    ) -> None:
        """Fill variables: a shard at a time in fast mode, a variable at a time when detached.

        An attached IPU session uploads all its variables at each write, so it is given one write.
        """
        if not self.is_ipu:
            for variable, reader in readers:
                _fast().write_variable(session, variable, reader)
                del reader  # It holds a whole tensor.
            return
        arrays = ((variable, _host_array(variable, reader)) for variable, reader in readers)
        if session.is_attached:
            session.weights_to_host()  # or the other variables would lose their updates
            session.write_variables_data(dict(arrays))
        else:
            for variable, array in arrays:
                session.write_variable_data(variable, array)

    def read(self, session: popxl.Session, variable: Variable) -> List[torch.Tensor]:
        """Return each group's data, which the next run may change."""
        if not self.is_ipu:
            return _fast().read_variable(session, variable)
        return list(torch.tensor(session.get_tensor_data(variable)).reshape(-1, *variable.shape))


def _host_array(variable: Variable, reader: ShardReader) -> np.ndarray:
    groups = range(variable.replica_grouping.num_groups)
    shards = np.stack([_as_array(reader(group), variable.dtype) for group in groups])
    return shards.reshape(variable.shape_on_host)


def _as_array(shard: torch.Tensor, dtype: popxl.dtype) -> np.ndarray:
    if shard.is_floating_point():
        return to_numpy(shard.float(), dtype)
    return shard.numpy().astype(dtype.as_numpy())  # Codes keep their bits, signed or not.


def choose_device(name: str, precision: str, quantize: str = "none") -> Device:
    """Resolve `auto` in either, and raise if this machine lacks the device."""
    usable = ["ipu_hw"] if has_sdk() else ["cuda"] * torch.cuda.is_available() + ["cpu"]
    name = usable[0] if name == "auto" else name
    if name not in (*usable, "ipu_model"):
        raise InputError(
            f"--device {name} {_why_unusable(name)}. "
            f"These work here: {', '.join(usable)}, ipu_model."
        )
    device = Device(name, _fastest_precision(name, quantize) if precision == "auto" else precision)
    device.require_possible()
    return device


def sdk_refusal(device: Device, quantize: str, replicas: int) -> str:
    """Say why an installed SDK probably cannot run a job. Our own runtime runs it, and warns."""
    if not has_sdk():
        return ""
    if (launcher := find_place().launcher) in ("srun", "mpirun"):
        return f"The SDK cannot share replicas among the processes of {launcher}. Use poprun."
    elsewhere = "--device ipu_hw, or simulate it with `python -m popxl_torch -m podtune`."
    if device.name == "ipu_model" and replicas > 1:
        return (
            f"The SDK's ipu_model runs one replica, not {replicas}. "
            f"Give --tp 1 --dp 1 or {elsewhere}"
        )
    if quantize == "int4" and device.name == "ipu_model":
        return f"The SDK's ipu_model lacks the kernel of --quantize int4. Give {elsewhere}"
    if quantize == "int4" and device.precision != "float16":
        return "On IPUs --quantize int4 computes in float16. Give --precision float16."
    local = replicas // popdist.getNumInstances()
    if local & (local - 1):
        return (
            f"The SDK takes IPUs in powers of two, so a process cannot run {local} replicas. "
            "Change --tp or --dp."
        )
    return ""


def scratch_root(scratch_dir: Optional[str]) -> Path:
    """Return `--scratch_dir`, or else the user's cache. /tmp comes last: it is often in memory."""
    if scratch_dir:
        return Path(scratch_dir)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "podtune")
    if cache.parts[0] != "~":  # as it stays for a user with no home
        existing = next(folder for folder in (cache, *cache.parents) if os.path.lexists(folder))
        if os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK):
            return cache
    return Path(_temporary_scratch().name)


@functools.lru_cache(maxsize=None)
def _temporary_scratch() -> "tempfile.TemporaryDirectory[str]":
    """Return a folder that is deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="podtune-")


def has_sdk() -> bool:
    return "popxl_torch" not in popart.versionString()


def _why_unusable(name: str) -> str:
    if has_sdk():
        return "is hidden by the Poplar SDK: start with `python -m popxl_torch -m podtune`"
    if name == "cuda":
        return "needs a GPU and a CUDA build of PyTorch"
    return "needs Graphcore's Poplar SDK, which is not installed"


def _fastest_precision(name: str, quantize: str) -> str:
    if name == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float16"
    # Beside quantised weights half precision saves little, and the CPU's kernels take float32.
    if name == "cpu" and quantize == "none" and _fast().has_native_bfloat16():
        return "bfloat16"
    return "float16" if name == "ipu_hw" else "float32"


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to --scratch_dir {folder}: {error.strerror}. Give another folder."
        ) from None
