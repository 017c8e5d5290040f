"""`Job`: the one way in which a command opens a model, fits it to the machine and loads it."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Optional, Protocol, Sequence, Tuple, TypeVar

from modelling import ModelConfig
from modelling.paging import default_context
from modelling.quantization import Rounding
from podtune.atomic import digest
from podtune.console import printable, stderr, warn
from podtune.data.columns import NO_FORMATS, Formats
from podtune.data.corpus import Corpus, prepare
from podtune.data.records import DataOptions
from podtune.data.sampling import Sample
from podtune.data.splits import TRAINING
from podtune.data.tally import Event
from podtune.device import Device, choose_device, scratch_root, sdk_refusal
from podtune.distributed.cluster import Cluster, join
from podtune.errors import InputError
from podtune.model_files.adapter import LoRAFlags
from podtune.model_files.source import Location, ModelSource, locate, open_model
from podtune.model_files.weights import Reader, Weights
from podtune.planning.choose import Choices, choose
from podtune.planning.needs import Machine, this_machine
from podtune.planning.workload import Shape, Workload
from podtune.settings import DEFAULT_NEW_TOKENS, DataSettings, FinetuneSettings, ModelSettings
from podtune.settings.declared import LOCAL, MODEL_NAMES
from podtune.sources import Source
from podtune.threads import keep_to_share

_FIRST_PROCESS_ONLY = ("prompt", "prompts", "json")
_INCIDENTAL_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_TYPICAL_PROMPT_TOKENS = 512


class _Loadable(Protocol):
    def load(self, read: Reader) -> None: ...


_Program = TypeVar("_Program", bound=_Loadable)
_Settings = TypeVar("_Settings", bound=ModelSettings)


@dataclass(frozen=True)
class Job:
    """A model on a device. A command calls `open`, reads its data, and calls `fit` and `load`.

    Every process makes the same calls. Each step checks that they all found the same thing, and
    the cheap steps come first, so that a mistake is reported before any weights are downloaded.
    """

    cluster: Cluster
    source: ModelSource
    config: ModelConfig
    device: Device
    _settings: ModelSettings = field(repr=False)
    choices: Choices = field(default_factory=Choices)  # Made by `fit`.
    draw_weights: Optional[Callable[[], Weights]] = None  # In place of the model's own.

    @classmethod
    def open(cls, settings: ModelSettings) -> "Job":
        """Choose the device, and read the model's config and tokenizer."""
        cluster = join(settings.layout)
        keep_to_share(cluster.local_count)
        exempt = (*LOCAL, *MODEL_NAMES, *_FIRST_PROCESS_ONLY)
        cluster.require_same({f"--{k}": v for k, v in asdict(settings).items() if k not in exempt})
        cluster.on_all(lambda: _device_of(settings))  # before anything is downloaded
        names = settings.model, settings.revision, settings.tokenizer, settings.base_model
        source = cluster.on_all(lambda: open_model(*names))
        settings = with_stored_bits(settings, source.implied_rounding)
        device = cluster.on_all(lambda: _device_of(settings))
        # Hosts may disagree on the fastest precision, and then the first decides.
        device = replace(device, precision=cluster.gather(device.precision)[0])
        device, config = cluster.on_all(lambda: _configure(settings, source, device))
        if cluster.count > 1:
            kept = {k: v for k, v in source.hf_config.items() if k not in _INCIDENTAL_CONFIG_KEYS}
            tokens = digest([source.tokenizer.get_vocab(), source.eos_token_ids])
            found = {"the model's config": digest(kept), "the tokenizer": tokens}
            cluster.require_same({"--device": device.name, **found})
        return cls(cluster, source, config, device, settings)

    @property
    def max_context(self) -> int:
        return max_context(self.config, getattr(self._settings, "max_context", None))

    @property
    def draft_tokens(self) -> int:
        """The most tokens that a draft guesses at a time, or 0 without one."""
        given = vars(self._settings)
        usual = 3 if given.get("draft_model") else 7 if given.get("draft") else 0
        return given.get("draft_tokens") or usual

    def open_draft(self) -> Optional["Job"]:
        """Open `--draft_model`, if there is one, with the same layout."""
        if not (name := getattr(self._settings, "draft_model", None)):
            return None
        own = {**dict.fromkeys(MODEL_NAMES), "model": name}
        try:
            if self.cluster.on_all(lambda: locate(name).read_rounding()):
                own["quantize"] = "none"  # It keeps the bits of its files.
            return Job.open(replace(self._settings, **own))
        except InputError as error:
            raise InputError(f"With --draft_model {name} in place of the model: {error}") from None

    def read_data(
        self,
        path: Source,
        recorded: Formats = NO_FORMATS,
        flag: str = "--data",
        splits: Sequence[str] = TRAINING,
    ) -> Corpus:
        """Tokenise the data at `path`. `recorded` has the formats that a tuned model came with."""
        settings = self._settings
        assert isinstance(settings, DataSettings)
        length = settings.row_length(self.config.max_positions)
        self.cluster.on_all(lambda: self.source.take_chat_template(settings.chat_template))
        options, spec = DataOptions.from_flags(vars(settings)), self.source.token_spec(self.config)
        scratch = scratch_root(settings.scratch_dir)
        sample = Sample.from_flags(vars(settings)) if flag == "--data" else None
        corpus = self.cluster.on_all(
            lambda: prepare(path, options, spec, length, scratch, recorded, splits, sample)
        )
        self.cluster.require_same({flag: corpus.digest})
        if corpus.tally[Event.CHAT]:
            self.source.begin_chats()
        if corpus.is_paired and not isinstance(settings, FinetuneSettings):
            stderr.print(printable(f"{path} holds preferences, so only its chosen answers count."))
            return corpus.without_rejected()
        return corpus

    def fit(self, command: str, **sizes: Any) -> "Job":
        """Return the job with its offload, recomputation and micro-batch size chosen.

        `sizes` are fields of the `Workload` that the settings do not give, or that override them.
        """
        decided = self.cluster.on_first(
            lambda: choose(self.workload(command, **sizes), self.machine())
        )
        choices = Choices(*decided)  # It has been through JSON.
        return replace(self.offloaded(choices.offload), choices=choices)

    def load(self, build: Callable[[], _Program]) -> _Program:
        """Find and check the weights, and only then build a program and fill it with them."""
        weights, program = self.weights, build()
        self.cluster.on_all(lambda: weights.load_into(program))
        return program

    @cached_property
    def weights(self) -> Weights:
        """The model's weights, downloaded if need be, to be read a tensor at a time."""
        if self.cluster.count > 1:
            self.cluster.require_same({"the model's weights": self.fingerprint})
        return self._weights

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the weights. Once they are loaded, one process may ask for it alone."""
        return self.cluster.on_all(self._weights.fingerprint)

    @cached_property
    def _weights(self) -> Weights:
        return self.cluster.on_all(self.open_weights)

    def open_weights(self) -> Weights:
        """Open the weights anew, on this process alone. To train LoRA, they are the base's."""
        if self.draw_weights:
            return self.draw_weights()
        trains_adapter = self.config.lora and isinstance(self._settings, FinetuneSettings)
        read = self.source.base_weights if trains_adapter else self.source.weights
        return read(self.config)

    def offloaded(self, offload: str) -> "Job":
        scratch_dir = self._settings.scratch_dir
        device = self.cluster.on_all(lambda: self.device.with_offload(offload, scratch_dir))
        return replace(self, device=device)

    def workload(self, command: str, **sizes: Any) -> Workload:
        local = self.cluster.local_count
        processes = {"instances": local, "hosts": max(1, self.cluster.count // local)}
        sizes["is_stored_half"] = is_stored_half(self.source.hf_config, self.source.location)
        return workload_of(command, self._settings, self.config, self.device, **processes, **sizes)

    def machine(self, output: Optional[Path] = None) -> Machine:
        return this_machine(self.device.name, scratch_root(self._settings.scratch_dir), output)

    def describe(self) -> str:
        """Return the line that names the model, and where it runs."""
        settings, config = self._settings, self.config
        copies = f" and dp {settings.dp}" if settings.dp > 1 else ""
        weights = f" with int{config.weight_bits} weights" if config.weight_bits else ""
        return (
            f"Model  {settings.model} ({config.family.name}) on {self.device.name} "
            f"in {self.device.precision}{weights} at tp {settings.tp}{copies}"
        )

    def announce(self, *lines: str) -> None:
        """Print some lines, then what `fit` chose, and a warning if the job will not fit."""
        for line in (*lines, *self.choices.notes):
            stderr.print(printable(line))
        for warning in self.choices.warnings:
            warn(warning)


def workload_of(
    command: str, settings: ModelSettings, config: ModelConfig, device: Device, **sizes: Any
) -> Workload:
    """Fill a `Workload` from the settings of the same names, and then from `sizes`."""
    given = {each.name: getattr(settings, each.name, None) for each in fields(Workload)}
    given.update(command=command, shape=Shape(config), device=device.name)
    given.update(precision=device.precision, **sizes)
    return Workload(**{name: value for name, value in given.items() if value is not None})


def is_stored_half(hf_config: Mapping[str, Any], location: Optional[Location]) -> bool:
    """Whether the weights arrive in half precision. An adapter is merged in float32."""
    dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    return dtype in ("float16", "bfloat16") and not (location and location.adapter)


def max_context(config: ModelConfig, asked: Optional[int]) -> int:
    """Return `--max_context` or its default, and raise if the model cannot take it."""
    if asked and asked > config.max_positions:
        raise InputError(
            f"--max_context {asked} is more than the model can take. "
            f"Give at most {config.max_positions}."
        )
    return asked or default_context(config)


def typical_length(config: ModelConfig, new_tokens: Optional[int]) -> int:
    """Estimate the tokens of a prompt and its continuation, before the prompts are known."""
    lengths = (_TYPICAL_PROMPT_TOKENS, new_tokens or DEFAULT_NEW_TOKENS)
    return min(config.max_positions, max(lengths) if config.encoder else sum(lengths))


def lora_flags(settings: FinetuneSettings) -> LoRAFlags:
    return LoRAFlags(*(getattr(settings, f"lora_{name}") for name in LoRAFlags._fields))


def with_stored_bits(settings: _Settings, stored: Optional[Rounding]) -> _Settings:
    """Quantised files run as they are, unless they are to be trained or rounded otherwise."""
    given: Any = settings
    trains = (
        isinstance(settings, FinetuneSettings) and getattr(given, "job", "finetune") == "finetune"
    )
    if stored is None or trains or getattr(given, "quantize", None) != "none":
        return settings
    return replace(given, quantize=f"int{stored.bits}")


def _device_of(settings: ModelSettings) -> Device:
    quantize, replicas = getattr(settings, "quantize", "none"), settings.layout.replicas
    # The backward pass multiplies by decoded weights, so training suits the usual precision.
    is_training = isinstance(settings, FinetuneSettings)
    device = choose_device(settings.device, settings.precision, "none" if is_training else quantize)
    if not device.is_ipu:
        return replace(device, kernels=settings.kernels)
    if device.name == "ipu_hw" and replicas > (settings.ipus or replicas):
        raise InputError(
            f"tp x dp takes {replicas} IPUs, but the pod has {settings.ipus}. "
            "Lower --tp or --dp, or correct --ipus."
        )
    if refusal := sdk_refusal(device, quantize, replicas):
        raise InputError(refusal)
    return replace(
        device, half_partials=settings.half_partials, remote_code_load=settings.remote_code_load
    )


def _configure(
    settings: ModelSettings, source: ModelSource, device: Device
) -> Tuple[Device, ModelConfig]:
    names = ("dp", "dropout", "attention_serialisation", "sequence_parallel", "quantize")
    given = {name: getattr(settings, name) for name in names if hasattr(settings, name)}
    given.setdefault("dropout", 0.0)  # Only training has any.
    device = device.suited_to(source.hf_config, is_auto=settings.precision == "auto")
    config = device.model_config(source.hf_config, settings.tp, **given)
    is_training = isinstance(settings, FinetuneSettings)
    return device, config if is_training else source.quantized(config)
