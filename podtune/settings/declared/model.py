"""Which model to load, where it runs, and the options of it that several commands share."""

from dataclasses import dataclass
from typing import Optional

from podtune.place import Layout
from podtune.settings.kinds import (
    BOOLEAN,
    LENGTH,
    NAME,
    PATH,
    POSITIVE,
    SEED,
    SIZE,
    one_of,
)

from . import flags
from .base import PRECISIONS, Settings, require

_DEVICES = ("cpu", "cuda", "ipu_model", "ipu_hw")


@dataclass(frozen=True)
class SourceSettings(Settings):
    """Which model to load."""

    model: str = flags.model(
        None, NAME, "A name on the Hugging Face Hub, or a model, checkpoint or adapter folder."
    )
    revision: Optional[str] = flags.model(None, NAME, "A branch, tag or commit on the Hub.")
    tokenizer: Optional[str] = flags.model(None, NAME, "A tokenizer other than the model's own.")
    base_model: Optional[str] = flags.model(
        None, NAME, "The base of the adapter in --model. Default: the one that it records."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.model, "--model", "a name on the Hub, a folder, or tiny for a trial")


@dataclass(frozen=True)
class ModelSettings(SourceSettings):
    """Which model to load, and where it runs."""

    tp: int = flags.device(1, SIZE, "Replicas to split the model across.")
    dp: int = flags.device(1, SIZE, "Copies of the split model, which share out the data.")
    instances: Optional[int] = flags.device(
        None, SIZE, "Local processes. Default: 1, or on CUDA as many GPUs as divide tp x dp."
    )
    device: str = flags.device("auto", one_of("auto", *_DEVICES), "Where to run.")
    precision: str = flags.device("auto", one_of("auto", *PRECISIONS), "What to compute in.")
    offload: str = flags.device(
        "auto", one_of("auto", "none", "host", "disk"), "Where weights and their state wait."
    )
    scratch_dir: Optional[str] = flags.device(
        None, PATH, "For offloaded files and tokens. Default: podtune in the user's cache folder."
    )
    kernels: str = flags.device(
        "auto", one_of("auto", "plain"), "plain leaves out podtune's own kernels and captures."
    )
    seed: int = flags.device(42, SEED, "The same seed and settings give the same result.")
    ipus: Optional[int] = flags.pod(
        None, SIZE, "IPUs in the pod. Default: as many as the job takes."
    )
    ipu_memory: float = flags.pod(900.0, POSITIVE, "MB on each IPU's chip.")
    remote_memory: Optional[float] = flags.pod(
        None, POSITIVE, "GB of streaming memory for each IPU. Default: not checked."
    )
    half_partials: bool = flags.pod(
        False, BOOLEAN, "Accumulate float16 products in float16: faster, but less exact."
    )
    remote_code_load: bool = flags.pod(
        False, BOOLEAN, "Keep each phase's code in streaming memory until it runs."
    )

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.instances, self.device)


@dataclass(frozen=True)
class Quantizing(Settings):
    quantize: str = flags.memory(
        "none",
        one_of("none", "int8", "int4"),
        "Round the weights to fewer bits. Training needs LoRA.",
    )


@dataclass(frozen=True)
class Templated(Settings):
    chat_template: Optional[str] = flags.chat(
        None, NAME, "A Jinja file, or a model whose chat template to use. Default: the model's."
    )


@dataclass(frozen=True)
class Caching(Settings):
    max_context: Optional[int] = flags.memory(
        None,
        LENGTH,
        "The most tokens of a prompt and its answer. Default: the model's limit, up to 16,384.",
    )
