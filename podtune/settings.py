"""Every setting, declared once. Flags, YAML keys and Python keywords all derive from here."""

import difflib
import math
import numbers
import os
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Tuple, Type, TypeVar

import yaml

from podtune.errors import InputError
from podtune.place import is_first_process


class Kind(NamedTuple):
    """The values that a setting takes."""

    type: type
    description: str
    metavar: str
    allows: Callable[[Any], bool] = lambda value: True
    many: bool = False  # The flag may be repeated, and its values make a tuple.


def _one_of(*names: str) -> Kind:
    return Kind(str, f"one of {', '.join(names)}", f"{{{','.join(names)}}}", names.__contains__)


_TEXT = Kind(str, "text", "TEXT")
_NAME = Kind(str, "a name", "NAME", lambda text: text != "" and "\0" not in text)
_PATH = _NAME._replace(description="a path", metavar="PATH")
_BOOLEAN = Kind(bool, "true or false", "true|false")
_COUNT = Kind(int, "a whole number of 0 or more", "N", lambda n: n >= 0)
_SIZE = Kind(int, "a whole number of 1 or more", "N", lambda n: n >= 1)
_LENGTH = Kind(int, "a whole number of 2 or more", "N", lambda n: n >= 2)
_SEED = Kind(int, f"a whole number from 0 to {2**32 - 1}", "N", lambda n: 0 <= n < 2**32)
_AMOUNT = Kind(float, "a number of 0 or more", "X", lambda x: 0 <= x < math.inf)
_POSITIVE = Kind(float, "a number above 0", "X", lambda x: 0 < x < math.inf)
_BELOW_ONE = Kind(float, "a number of 0 or more and below 1", "X", lambda x: 0 <= x < 1)
_UP_TO_ONE = Kind(float, "a number above 0 and at most 1", "X", lambda x: 0 < x <= 1)
_EPSILON = Kind(float, "a number of 1e-30 or more", "X", lambda x: 1e-30 <= x < math.inf)
_FRACTION = Kind(float, "a number above 0 and below 1", "X", lambda x: 0 < x < 1)
_NUMBER = Kind(float, "a number", "X", math.isfinite)
_FORMAT = _TEXT._replace(metavar="FORMAT")
_STOPS = Kind(str, "text that is not empty", "TEXT", bool, many=True)
_NAMES = Kind(str, "names with commas between them", "NAME,...", bool, many=True)
_CELLS = Kind(str, "COLUMN=VALUE", "COLUMN=VALUE", lambda text: text.find("=") > 0, many=True)
_LARGEST_SIZE = 2**31 - 1
_PRECISIONS = ("float32", "bfloat16", "float16")
_DEVICES = ("cpu", "cuda", "ipu_model", "ipu_hw")
_RIVALS = [("steps", "epochs"), ("prompt", "prompts"), ("eval_data", "eval_fraction")]
_LORA_OPTIONS = ("lora_alpha", "lora_targets", "lora_dropout")

DEFAULT_NEW_TOKENS = 128


def _group(title: str) -> Callable[[Any, Kind, str], Any]:
    return lambda default, kind, help: field(
        default=default, metadata={"group": title, "kind": kind, "help": help}
    )


_model, _device, _data, _run = map(_group, ["Model", "Device", "Data", "Run"])
_optimiser, _prompts, _decoding = map(_group, ["Optimiser (AdamW)", "Prompts", "Decoding"])
_plan, _check, _result = map(_group, ["Plan", "Check", "Result"])
_validation, _lora, _memory = map(_group, ["Validation", "LoRA", "Memory"])


@dataclass(frozen=True)
class _Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default:
                object.__setattr__(self, setting.name, _convert(setting, value))
        for pair in _RIVALS:
            if all(getattr(self, name, None) is not None for name in pair):
                raise InputError("Give either --{} or --{}, not both.".format(*pair))


@dataclass(frozen=True)
class SourceSettings(_Settings):
    """Which model to load."""

    model: str = _model(
        None, _NAME, "A name on the Hugging Face Hub, or a model or adapter folder."
    )
    revision: Optional[str] = _model(None, _NAME, "A branch, tag or commit on the Hub.")
    tokenizer: Optional[str] = _model(None, _NAME, "A tokenizer other than the model's own.")
    base_model: Optional[str] = _model(
        None, _NAME, "The base of the adapter in --model. Default: the one that it records."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.model, "--model", "a name on the Hub, a folder, or tiny for a trial")


@dataclass(frozen=True)
class ModelSettings(SourceSettings):
    """Which model to load, and where it runs."""

    tp: int = _device(1, _SIZE, "Replicas to split the model across.")
    dp: int = _device(1, _SIZE, "Copies of the split model, which share out the data.")
    instances: Optional[int] = _device(
        None, _SIZE, "Local processes. Default: 1, or on CUDA as many GPUs as divide tp x dp."
    )
    device: str = _device("auto", _one_of("auto", *_DEVICES), "Where to run.")
    precision: str = _device("auto", _one_of("auto", *_PRECISIONS), "What to compute in.")
    offload: str = _device(
        "auto", _one_of("auto", "none", "host", "disk"), "Where weights and their state wait."
    )
    scratch_dir: Optional[str] = _device(
        None, _PATH, "For offloaded files and tokens. Default: podtune in the user's cache folder."
    )
    seed: int = _device(42, _SEED, "The same seed and settings give the same result.")


@dataclass(frozen=True)
class DataSettings(_Settings):
    """Which files hold the examples, and how their records become tokens."""

    data: str = _data(None, _PATH, "A file, folder or glob: text, JSON, CSV, TSV or Parquet.")
    prompt_format: Optional[str] = _data(
        None, _FORMAT, "Builds each prompt from columns, as in '{question} =>'."
    )
    completion_format: Optional[str] = _data(
        None, _FORMAT, "Builds what follows the prompt, as in ' {answer}'."
    )
    text_split: str = _data(
        "file", _one_of("file", "paragraph", "line"), "What one example of plain text is."
    )
    skip_rows: Tuple[str, ...] = _data(
        (), _CELLS, "Leave out, and count, rows that have this value. May be repeated."
    )
    append_eos: bool = _data(True, _BOOLEAN, "End each example with an end-of-text token.")
    sequence_length: Optional[int] = _data(
        None, _LENGTH, "Tokens in one packed row. Default: 512, or the model's limit if lower."
    )

    def _require_data(self) -> None:
        _require(self.data, "--data", "a file, folder or glob of text, JSON, CSV, TSV or Parquet")


@dataclass(frozen=True)
class FinetuneSettings(ModelSettings, DataSettings):
    """The settings of `podtune finetune`."""

    from_scratch: bool = _model(
        False, _BOOLEAN, "Start from random weights, with the config and tokenizer of --model."
    )
    word_vectors: Optional[str] = _model(
        None, _PATH, "With --from_scratch, a text file of vectors to start the embeddings from."
    )
    output: str = _run(None, _PATH, "A new or empty folder for the results.")
    overwrite: bool = _run(False, _BOOLEAN, "Replace the run in --output once this one is done.")
    resume: bool = _run(False, _BOOLEAN, "Continue the run in --output, if there is one.")
    save_every: Optional[int] = _run(
        None, _SIZE, "Steps between checkpoints. Default: one every 30 minutes, and at the end."
    )
    keep_checkpoints: int = _run(2, _SIZE, "How many of the newest checkpoints stay.")
    steps: Optional[int] = _run(None, _SIZE, "Updates to make, in place of --epochs.")
    epochs: Optional[int] = _run(None, _SIZE, "Passes over the data. Default: 3.")
    batch_size: int = _run(4, _SIZE, "Rows in one update.")
    micro_batch_size: Optional[int] = _memory(
        None, _SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    micro_batches_per_pass: Optional[int] = _memory(
        None, _SIZE, "Micro-batches for each load of the weights. Default: 1, more with offload."
    )
    recompute: Optional[bool] = _memory(
        None, _BOOLEAN, "Save memory by computing activations twice. Default: if memory needs it."
    )
    sequence_parallel: bool = _memory(
        False, _BOOLEAN, "Between split regions, each replica holds only its share of the tokens."
    )
    attention_serialisation: int = _memory(
        1, _SIZE, "Attend in this many pieces. Saves memory on IPUs, or with attention dropout."
    )
    save_precision: str = _run("float32", _one_of(*_PRECISIONS), "Precision of the saved model.")
    tensorboard: bool = _run(False, _BOOLEAN, "Also log to tensorboard/ in --output.")
    dry_run: bool = _run(False, _BOOLEAN, "Show the data and the plan, and stop.")
    eval_data: Optional[str] = _validation(None, _PATH, "Data to validate on, read like --data.")
    eval_fraction: Optional[float] = _validation(
        None, _FRACTION, "Hold out this share of --data, in whole groups of equal prompts."
    )
    eval_every: Optional[int] = _validation(
        None, _SIZE, "Steps between validations. Default: once an epoch, at most 10 times a run."
    )
    lora_rank: int = _lora(0, _COUNT, "Train an adapter of this rank; 0 trains every weight.")
    lora_alpha: Optional[float] = _lora(
        None, _POSITIVE, "Scales the adapter by alpha / rank. Default: twice the rank."
    )
    lora_targets: Tuple[str, ...] = _lora(
        (), _NAMES, "Linears to adapt, as in q_proj,v_proj. Default: all those of the blocks."
    )
    lora_dropout: float = _lora(0.0, _BELOW_ONE, "Dropout on the adapter's input.")
    learning_rate: Optional[float] = _optimiser(
        None, _AMOUNT, "The rate at the end of the warm-up. Default: 5e-5, or 2e-4 with LoRA."
    )
    warmup_steps: int = _optimiser(0, _COUNT, "Steps over which the rate rises from 0.")
    schedule: str = _optimiser(
        "linear", _one_of("constant", "linear", "cosine"), "How the rate then falls to 0."
    )
    weight_decay: float = _optimiser(0.0, _AMOUNT, "Not applied to biases and norms.")
    max_grad_norm: float = _optimiser(1.0, _AMOUNT, "Clip gradients to this norm; 0 never clips.")
    dropout: Optional[float] = _optimiser(None, _BELOW_ONE, "Default: the model's own.")
    adam_beta1: float = _optimiser(0.9, _BELOW_ONE, "Decay of the gradient's mean.")
    adam_beta2: float = _optimiser(0.999, _BELOW_ONE, "Decay of the gradient's mean square.")
    adam_epsilon: float = _optimiser(1e-8, _EPSILON, "Added to the update's denominator.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_paths()
        self._refuse_idle_flags()

    @property
    def peak_learning_rate(self) -> float:
        default = 2e-4 if self.lora_rank else 5e-5
        return default if self.learning_rate is None else self.learning_rate

    @property
    def validates(self) -> bool:
        return self.eval_data is not None or self.eval_fraction is not None

    def _require_paths(self) -> None:
        self._require_data()
        if is_first_process():
            _require(self.output, "--output", "a new folder for the results")

    def _refuse_idle_flags(self) -> None:
        for name in _LORA_OPTIONS:
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"--{name} does nothing without LoRA. Add --lora_rank 8, say.")
        if self.eval_every and not self.validates:
            raise InputError(
                "--eval_every has nothing to score. Add --eval_data or --eval_fraction."
            )
        if self.word_vectors and not self.from_scratch:
            raise InputError("--word_vectors start a new model's embeddings. Add --from_scratch.")
        if self.from_scratch and self.lora_rank:
            raise InputError(
                "--lora_rank would freeze the random weights of --from_scratch. Give one of them."
            )


@dataclass(frozen=True)
class EvaluateSettings(ModelSettings, DataSettings):
    """The settings of `podtune evaluate`."""

    batch_size: int = _memory(4, _SIZE, "The most rows scored together, over all replicas.")
    micro_batch_size: Optional[int] = _memory(
        None, _SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    json: bool = _result(False, _BOOLEAN, "Print the result as JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_data()


@dataclass(frozen=True)
class DecodingSettings(_Settings):
    """How each new token is chosen. None leaves a choice to the model's generation config."""

    max_new_tokens: Optional[int] = _decoding(
        None, _SIZE, f"Stop after this many tokens. Default: the model's, or {DEFAULT_NEW_TOKENS}."
    )
    min_new_tokens: Optional[int] = _decoding(
        None, _COUNT, "Forbid end-of-text before this many tokens. Default: the model's, or 0."
    )
    stop: Tuple[str, ...] = _decoding((), _STOPS, "End just before this text. May be repeated.")
    temperature: float = _decoding(0.0, _AMOUNT, "0 takes the likeliest token; more samples.")
    top_k: int = _decoding(0, _COUNT, "Sample from this many likeliest tokens; 0 means all.")
    top_p: float = _decoding(1.0, _UP_TO_ONE, "Sample from the likeliest that sum to this.")
    repetition_penalty: Optional[float] = _decoding(
        None, _POSITIVE, "Above 1, discourages repeated tokens. Default: the model's, or 1."
    )
    no_repeat_ngram_size: Optional[int] = _decoding(
        None, _COUNT, "Never repeat this many tokens in a row. Default: the model's, or 0 for off."
    )
    num_beams: Optional[int] = _decoding(
        None, _SIZE, "Search with this many beams. Default: the model's, or 1."
    )
    length_penalty: Optional[float] = _decoding(
        None,
        _NUMBER,
        "Divide a beam's score by its length to this power. Default: the model's, or 1.",
    )
    early_stopping: Optional[bool] = _decoding(
        None, _BOOLEAN, "End a search once --num_beams beams have ended. Default: the model's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            raise InputError(
                f"--min_new_tokens {self.min_new_tokens} is more than --max_new_tokens "
                f"{self.max_new_tokens}. Lower the one or raise the other."
            )


@dataclass(frozen=True)
class GenerateSettings(ModelSettings, DecodingSettings):
    """The settings of `podtune generate`."""

    prompt: Optional[str] = _prompts(None, _TEXT, "One prompt. Default: standard input.")
    prompts: Optional[str] = _prompts(None, _PATH, "Any data file. Plain text has one a line.")
    prompt_format: Optional[str] = _prompts(
        None, _FORMAT, "Builds each prompt from the columns of --prompts. Default: the model's."
    )
    batch_size: int = _prompts(8, _SIZE, "Prompts decoded together.")
    json: bool = _prompts(False, _BOOLEAN, "Print one line of JSON for each prompt.")


@dataclass(frozen=True)
class PlanSettings(FinetuneSettings):
    """The settings of `podtune plan`: those of the job, which needs no data or output yet."""

    job: str = _plan("finetune", _one_of("finetune", "generate"), "The command to plan for.")
    shape: Optional[str] = _plan(None, _PATH, "A config.json to plan from, in place of --model's.")
    json: bool = _plan(False, _BOOLEAN, "Print the plan as JSON.")

    def _require_paths(self) -> None:
        """A plan reads no data, and writes nothing."""


@dataclass(frozen=True)
class VerifySettings(ModelSettings):
    """The settings of `podtune verify`."""

    sequence_length: Optional[int] = _check(None, _LENGTH, "Tokens to compare on.")
    json: bool = _check(False, _BOOLEAN, "Print the differences as JSON.")


@dataclass(frozen=True)
class ConvertSettings(SourceSettings):
    """The settings of `podtune convert`."""

    output: str = _result(None, _PATH, "A new or empty folder for the model.")
    save_precision: Optional[str] = _result(None, _one_of(*_PRECISIONS), "Default: the source's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.output, "--output", "a new folder for the model")


S = TypeVar("S", bound=_Settings)
_IN_FILES = {each.name: each for each in fields(PlanSettings) + fields(GenerateSettings)}
_LISTS = {name for name, setting in _IN_FILES.items() if setting.metadata["kind"].many}


def resolve(settings_class: Type[S], config: Optional[str] = None, **keywords: Any) -> S:
    """The settings of a preset or YAML file, overridden by keywords."""
    known = [setting.name for setting in fields(settings_class)]
    for name in keywords:
        if name not in known:
            raise InputError(f"There is no setting {name}. {suggest(name, known)}")
    saved = {} if config is None else _read_config(os.fspath(config))
    if keywords.get("model") not in (None, saved.get("model")):
        saved.pop("shape", None)  # It was that of the other model.
    for pair in _RIVALS:
        if any(keywords.get(name) is not None for name in pair):
            saved = {name: value for name, value in saved.items() if name not in pair}
    if keywords.get("lora_rank") in (0, "0"):
        saved = {name: value for name, value in saved.items() if name not in _LORA_OPTIONS}
    if keywords.get("job", saved.get("job")) == "generate":
        saved.setdefault("batch_size", GenerateSettings.batch_size)
    return settings_class(**{**{name: saved[name] for name in known if name in saved}, **keywords})


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from an unknown name to the nearest known one."""
    known = list(known)
    word = name.lstrip("-").lower()
    initials = {"".join(part[0] for part in each.lstrip("-").split("_")): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), known, 1, cutoff=0.65)
    nearest += [each for each in known if len(word) > 2 and word in each]
    nearest += [initials[word]] if word in initials else []
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."


def _require(value: Optional[str], flag: str, what: str) -> None:
    if value is None:
        raise InputError(f"{flag} is missing. Give {what}.")


def _convert(setting: "Field[Any]", given: Any) -> Any:
    kind: Kind = setting.metadata["kind"]
    if not kind.many:
        return _convert_one(setting, given)
    items = given if isinstance(given, (list, tuple)) else () if given is None else [given]
    values = [_convert_one(setting, item) for item in items]
    if kind is _NAMES:
        values = [name for value in values for name in value.replace(",", " ").split()]
    return tuple(values)


def _convert_one(setting: "Field[Any]", given: Any) -> Any:
    """Check a value. Text becomes a number or a boolean only where the setting asks for one."""
    kind: Kind = setting.metadata["kind"]
    value: Any = os.fspath(given) if isinstance(given, os.PathLike) else given
    if kind.type is bool and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower())
    elif kind.type in (int, float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if isinstance(value, (str, numbers.Integral if kind.type is int else numbers.Real)):
                value = kind.type(given)
    elif kind in (_NAME, _PATH) and isinstance(value, str) and kind.allows(value):
        value = os.path.expanduser(value)
    if kind in (_COUNT, _SIZE, _LENGTH) and isinstance(value, int) and value > _LARGEST_SIZE:
        raise InputError(f"--{setting.name} must be at most {_LARGEST_SIZE:,}.")
    if isinstance(value, bool) is not (kind.type is bool) or not (
        isinstance(value, kind.type) and kind.allows(value)
    ):
        raise InputError(f"--{setting.name} must be {kind.description}, not {given!r}.")
    return value


def _read_config(config: str) -> Dict[str, Any]:
    """The checked values of a preset or YAML file, for every command."""
    package = Path(__file__).resolve().parent
    presets = package / "presets" if (package / "presets").is_dir() else package.parent / "config"
    named = {path.stem: path for path in sorted(presets.glob("*.yaml"))}
    path = Path(os.path.expanduser(config))
    if config in named and not path.is_file():
        path = named[config]
    try:
        entries = _read_yaml(path)
    except OSError as error:
        raise InputError(
            f"Cannot read --config {config}: {error.strerror}. "
            f"Give a YAML file or a preset: {', '.join(named)}."
        ) from None
    known = _IN_FILES
    values: Dict[str, Any] = {}
    for line, name, text in entries:
        try:
            if name not in known:
                raise InputError(f"there is no setting {name}. {suggest(name, known)}")
            if name in values:
                raise InputError(f"{name} is set a second time. Keep one.")
            values[name] = None if text is None else _convert(known[name], text)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    for name in ("data", "shape"):
        if values.get(name) and path.resolve().parent == presets:
            values[name] = os.path.normpath(presets / values[name])
    return {name: value for name, value in values.items() if value is not None}


def _read_yaml(path: Path) -> List[Tuple[int, str, Any]]:
    """Line, key and text of each entry. YAML's own guesses would misread 5e-5, 0123 and no."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. Write lines such as `batch_size: 4`.")
    entries = []
    for key, value in root.value:
        line = key.start_mark.line + 1
        is_list = (
            isinstance(value, yaml.SequenceNode) and str(key.value).replace("-", "_") in _LISTS
        )
        items = value.value if is_list else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise InputError(
                f"{path}, line {line}: a setting takes one value, not a list or a section. "
                "If this is text, put it in quotes."
            )
        text = [item.value for item in items] if is_list else value.value
        entries.append(
            (line, key.value.replace("-", "_"), None if value.tag.endswith(":null") else text)
        )
    return entries
