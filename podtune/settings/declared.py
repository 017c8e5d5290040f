"""Every setting, declared once. Flags, YAML keys and Python keywords all derive from here."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Callable, List, Optional, Tuple

from podtune.errors import InputError
from podtune.place import Layout, is_first_process

from .kinds import (
    AMOUNT,
    BELOW_ONE,
    BOOLEAN,
    CELLS,
    CHOICES,
    COUNT,
    DRAFT_TOKENS,
    ENCODING,
    EPSILON,
    FORMAT,
    FRACTION,
    HOST,
    KEY,
    LENGTH,
    NAME,
    NAMES,
    NUMBER,
    PATH,
    PORT,
    POSITIVE,
    SCHEMA,
    SEED,
    SIZE,
    STOPS,
    TEXT,
    UP_TO_ONE,
    Kind,
    convert,
    one_of,
)

_PRECISIONS = ("float32", "bfloat16", "float16")
_DEVICES = ("cpu", "cuda", "ipu_model", "ipu_hw")
#: Pairs of which only one may be given.
EXCLUSIVE = [("steps", "epochs"), ("prompt", "prompts"), ("eval_data", "eval_fraction")]
EXCLUSIVE += [("draft", "draft_model"), ("data", "tasks")]
#: Settings that name a model. Its content is compared, between processes and on resume.
MODEL_NAMES = ("model", "revision", "tokenizer", "base_model", "chat_template")
#: Settings that may differ between the hosts of a job, and between the starts of a run.
LOCAL = (
    *("data", "eval_data", "word_vectors", "encoding", "output", "scratch_dir"),
    *("instances", "resume", "overwrite", "tensorboard"),
)
LORA_OPTIONS = ("lora_alpha", "lora_targets", "lora_dropout")

_DEFAULT_SEQUENCE_LENGTH = 512
DEFAULT_NEW_TOKENS = 128
KEY_VARIABLE = "PODTUNE_API_KEY"


#: The sections of `--help`. What a user must give comes first, and what can be left out last.
GROUPS: List[str] = []


def _group(title: str) -> Callable[[Any, Kind, str], Any]:
    """Return a function that declares a flag in a new section, from its default, kind and help."""
    GROUPS.append(title)
    return lambda default, kind, help: field(
        default=default, metadata={"group": title, "kind": kind, "help": help}
    )


_model, _plan, _data, _prompts, _chat = map(_group, ["Model", "Plan", "Data", "Prompts", "Chat"])
_decoding, _run, _validation, _lora = map(_group, ["Decoding", "Run", "Validation", "LoRA"])
_server, _form, _draft, _tasks = map(_group, ["Server", "Constraints", "Drafts", "Tasks"])
_optimiser, _check, _result = map(_group, ["Optimiser (AdamW)", "Check", "Result"])
_device, _memory, _pod = map(_group, ["Device", "Memory", "IPU pod"])


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default:
                object.__setattr__(self, setting.name, convert(setting, value))
        for pair in EXCLUSIVE:
            if all(getattr(self, name, None) not in (None, ()) for name in pair):
                raise InputError("Give either --{} or --{}, not both.".format(*pair))


@dataclass(frozen=True)
class SourceSettings(Settings):
    """Which model to load."""

    model: str = _model(
        None, NAME, "A name on the Hugging Face Hub, or a model, checkpoint or adapter folder."
    )
    revision: Optional[str] = _model(None, NAME, "A branch, tag or commit on the Hub.")
    tokenizer: Optional[str] = _model(None, NAME, "A tokenizer other than the model's own.")
    base_model: Optional[str] = _model(
        None, NAME, "The base of the adapter in --model. Default: the one that it records."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.model, "--model", "a name on the Hub, a folder, or tiny for a trial")


@dataclass(frozen=True)
class ModelSettings(SourceSettings):
    """Which model to load, and where it runs."""

    tp: int = _device(1, SIZE, "Replicas to split the model across.")
    dp: int = _device(1, SIZE, "Copies of the split model, which share out the data.")
    instances: Optional[int] = _device(
        None, SIZE, "Local processes. Default: 1, or on CUDA as many GPUs as divide tp x dp."
    )
    device: str = _device("auto", one_of("auto", *_DEVICES), "Where to run.")
    precision: str = _device("auto", one_of("auto", *_PRECISIONS), "What to compute in.")
    offload: str = _device(
        "auto", one_of("auto", "none", "host", "disk"), "Where weights and their state wait."
    )
    scratch_dir: Optional[str] = _device(
        None, PATH, "For offloaded files and tokens. Default: podtune in the user's cache folder."
    )
    seed: int = _device(42, SEED, "The same seed and settings give the same result.")
    ipus: Optional[int] = _pod(None, SIZE, "IPUs in the pod. Default: as many as the job takes.")
    ipu_memory: float = _pod(900.0, POSITIVE, "MB on each IPU's chip.")
    remote_memory: Optional[float] = _pod(
        None, POSITIVE, "GB of streaming memory for each IPU. Default: not checked."
    )
    half_partials: bool = _pod(
        False, BOOLEAN, "Accumulate float16 products in float16: faster, but less exact."
    )
    remote_code_load: bool = _pod(
        False, BOOLEAN, "Keep each phase's code in streaming memory until it runs."
    )

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.instances, self.device)


@dataclass(frozen=True)
class _Quantizing(Settings):
    quantize: str = _memory(
        "none", one_of("none", "int8", "int4"), "Round the weights to fewer bits. Not for training."
    )


@dataclass(frozen=True)
class _Templated(Settings):
    chat_template: Optional[str] = _chat(
        None, NAME, "A Jinja file, or a model whose chat template to use. Default: the model's."
    )


@dataclass(frozen=True)
class _Caching(Settings):
    max_context: Optional[int] = _memory(
        None,
        LENGTH,
        "The most tokens of a prompt and its answer. Default: the model's limit, up to 16,384.",
    )


@dataclass(frozen=True)
class DataSettings(_Templated):
    """Which files hold the examples, and how their records become tokens."""

    data: str = _data(None, PATH, "A file, folder or glob: text, JSON, CSV, TSV or Parquet.")
    encoding: Optional[str] = _data(
        None, ENCODING, "For files that are not Unicode, as in cp1252. Default: guessed."
    )
    prompt_format: Optional[str] = _data(
        None, FORMAT, "Builds each prompt from columns, as in '{question} =>'."
    )
    completion_format: Optional[str] = _data(None, FORMAT, "Builds each answer, as in ' {answer}'.")
    text_split: str = _data(
        "file", one_of("file", "paragraph", "line"), "What one example of plain text is."
    )
    skip_rows: Tuple[str, ...] = _data(
        (), CELLS, "Leave out, and count, rows that have this value. May be repeated."
    )
    append_eos: bool = _data(True, BOOLEAN, "End each example with an end-of-text token.")
    sequence_length: Optional[int] = _data(
        None, LENGTH, "Tokens in one packed row. Default: 512, or the model's limit if lower."
    )

    def row_length(self, max_positions: int) -> int:
        """Return `sequence_length` or its default, and raise if the model cannot take it."""
        length = self.sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, max_positions)
        if length > max_positions:
            raise InputError(
                f"--sequence_length {length} is more than the model can take. "
                f"Give at most {max_positions}."
            )
        return length

    def _require_data(self) -> None:
        _require(self.data, "--data", "a file, folder or glob of text, JSON, CSV, TSV or Parquet")


@dataclass(frozen=True)
class FinetuneSettings(ModelSettings, DataSettings):
    """The settings of `podtune finetune`."""

    from_scratch: bool = _model(
        False, BOOLEAN, "Start from random weights, with the config and tokenizer of --model."
    )
    word_vectors: Optional[str] = _model(
        None, PATH, "With --from_scratch, a text file of vectors to start the embeddings from."
    )
    output: str = _run(None, PATH, "A new or empty folder for the results.")
    overwrite: bool = _run(False, BOOLEAN, "Replace the run in --output once this one is done.")
    resume: bool = _run(False, BOOLEAN, "Continue the run in --output, if there is one.")
    save_every: Optional[int] = _run(
        None, SIZE, "Steps between checkpoints. Default: one every 30 minutes, and at the end."
    )
    keep_checkpoints: int = _run(2, SIZE, "How many of the newest checkpoints stay.")
    steps: Optional[int] = _run(None, SIZE, "Updates to make, in place of --epochs.")
    epochs: Optional[int] = _run(None, SIZE, "Passes over the data. Default: 3.")
    batch_size: int = _run(4, SIZE, "Rows in one update.")
    micro_batch_size: Optional[int] = _memory(
        None, SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    micro_batches_per_pass: Optional[int] = _memory(
        None, SIZE, "Micro-batches for each load of the weights. Default: 1, more with offload."
    )
    recompute: Optional[bool] = _memory(
        None, BOOLEAN, "Save memory by computing activations twice. Default: if memory needs it."
    )
    sequence_parallel: bool = _memory(
        False, BOOLEAN, "Between split regions, each replica holds only its share of the tokens."
    )
    attention_serialisation: int = _memory(
        1, SIZE, "Attend in this many pieces. Saves memory on IPUs."
    )
    save_precision: str = _run("float32", one_of(*_PRECISIONS), "Precision of the saved model.")
    tensorboard: bool = _run(False, BOOLEAN, "Also log to tensorboard/ in --output.")
    dry_run: bool = _run(False, BOOLEAN, "Show the data and the plan, and stop.")
    eval_data: Optional[str] = _validation(None, PATH, "Data to validate on, read like --data.")
    eval_fraction: Optional[float] = _validation(
        None, FRACTION, "Hold out this share of --data, in whole groups of equal prompts."
    )
    eval_every: Optional[int] = _validation(
        None, SIZE, "Steps between validations. Default: once an epoch, at most 10 times a run."
    )
    lora_rank: int = _lora(0, COUNT, "Train an adapter of this rank; 0 trains every weight.")
    lora_alpha: Optional[float] = _lora(
        None, POSITIVE, "Scales the adapter by alpha / rank. Default: twice the rank."
    )
    lora_targets: Tuple[str, ...] = _lora(
        (), NAMES, "Linears to adapt, as in q_proj,v_proj. Default: all those of the blocks."
    )
    lora_dropout: float = _lora(0.0, BELOW_ONE, "Dropout on the adapter's input.")
    learning_rate: Optional[float] = _optimiser(
        None, AMOUNT, "The rate at the end of the warm-up. Default: 5e-5, or 2e-4 with LoRA."
    )
    warmup_steps: int = _optimiser(0, COUNT, "Steps over which the rate rises from 0.")
    schedule: str = _optimiser(
        "linear", one_of("constant", "linear", "cosine"), "How the rate then falls to 0."
    )
    weight_decay: float = _optimiser(0.0, AMOUNT, "Not applied to biases and norms.")
    max_grad_norm: float = _optimiser(1.0, AMOUNT, "Clip gradients to this norm; 0 never clips.")
    dropout: Optional[float] = _optimiser(
        None, BELOW_ONE, "One rate for every dropout in the model. Default: its own."
    )
    adam_beta1: float = _optimiser(0.9, BELOW_ONE, "Decay of the gradient's mean.")
    adam_beta2: float = _optimiser(0.999, BELOW_ONE, "Decay of the gradient's mean square.")
    adam_epsilon: float = _optimiser(1e-8, EPSILON, "Added to the update's denominator.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_paths()
        self._refuse_useless_flags()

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

    def _refuse_useless_flags(self) -> None:
        for name in LORA_OPTIONS:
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
class EvaluateSettings(ModelSettings, DataSettings, _Caching, _Quantizing):
    """The settings of `podtune evaluate`."""

    batch_size: int = _memory(4, SIZE, "Rows scored together, and at least one for each --dp.")
    micro_batch_size: Optional[int] = _memory(
        None, SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    tasks: Tuple[str, ...] = _tasks(
        (), NAMES, "Tasks of lm-evaluation-harness, in place of --data."
    )
    include_path: Optional[str] = _tasks(None, PATH, "A folder with task files of your own.")
    num_fewshot: Optional[int] = _tasks(
        None, COUNT, "Solved examples before each question. Default: the task's."
    )
    limit: Optional[int] = _tasks(None, SIZE, "Take only this many questions of each task.")
    json: bool = _result(False, BOOLEAN, "Print the result as JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tasks:
            return
        for name in ("include_path", "num_fewshot", "limit"):
            if getattr(self, name) is not None:
                raise InputError(f"--{name} does nothing without --tasks.")
        self._require_data()


@dataclass(frozen=True)
class DecodingSettings(Settings):
    """How each new token is chosen. None leaves a choice to the model's generation config."""

    max_new_tokens: Optional[int] = _decoding(
        None, SIZE, f"Stop after this many tokens. Default: the model's, or {DEFAULT_NEW_TOKENS}."
    )
    min_new_tokens: Optional[int] = _decoding(
        None, COUNT, "Forbid end-of-text before this many tokens. Default: the model's, or 0."
    )
    stop: Tuple[str, ...] = _decoding((), STOPS, "End just before this text. May be repeated.")
    temperature: float = _decoding(0.0, AMOUNT, "0 takes the likeliest token; more samples.")
    top_k: int = _decoding(0, COUNT, "Sample from this many likeliest tokens; 0 means all.")
    top_p: float = _decoding(1.0, UP_TO_ONE, "Sample from the likeliest that sum to this.")
    repetition_penalty: Optional[float] = _decoding(
        None, POSITIVE, "Above 1, discourages repeated tokens. Default: the model's, or 1."
    )
    presence_penalty: float = _decoding(0.0, NUMBER, "Lowers the logit of a token already written.")
    frequency_penalty: float = _decoding(0.0, NUMBER, "Lowers it again for each time.")
    no_repeat_ngram_size: Optional[int] = _decoding(
        None, COUNT, "Never repeat this many tokens in a row. Default: the model's, or 0 for off."
    )
    num_beams: Optional[int] = _decoding(
        None, SIZE, "Search with this many beams. Default: the model's, or 1."
    )
    length_penalty: Optional[float] = _decoding(
        None,
        NUMBER,
        "Higher favours longer beams. Default: the model's, or 1.",
    )
    early_stopping: Optional[bool] = _decoding(
        None, BOOLEAN, "End a search once --num_beams beams have ended. Default: the model's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            raise InputError(
                f"--min_new_tokens {self.min_new_tokens} is more than --max_new_tokens "
                f"{self.max_new_tokens}. Lower the one or raise the other."
            )


@dataclass(frozen=True)
class _Drafting(Settings):
    """Who guesses the next tokens, so that the model can check several in one step."""

    draft: Optional[str] = _draft(None, one_of("ngram"), "Guess that the text repeats itself.")
    draft_model: Optional[str] = _draft(None, NAME, "Let a small model with the same tokens guess.")
    draft_tokens: Optional[int] = _draft(
        None, DRAFT_TOKENS, "The most tokens in a guess. Default: 7, or 3 from a model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_tokens and not (self.draft or self.draft_model):
            raise InputError("--draft_tokens does nothing without --draft or --draft_model.")


@dataclass(frozen=True)
class GenerateSettings(
    ModelSettings, DecodingSettings, _Drafting, _Caching, _Quantizing, _Templated
):
    """The settings of `podtune generate`."""

    prompt: Optional[str] = _prompts(None, TEXT, "One prompt. Default: standard input.")
    prompts: Optional[str] = _prompts(None, PATH, "Any data file. Plain text has one a line.")
    encoding: Optional[str] = _prompts(
        None, ENCODING, "For files that are not Unicode, as in cp1252. Default: guessed."
    )
    prompt_format: Optional[str] = _prompts(
        None, FORMAT, "Builds each prompt from the columns of --prompts. Default: the model's."
    )
    chat: bool = _chat(False, BOOLEAN, "Send each prompt as a user's turn. Typed ones form a chat.")
    system: Optional[str] = _chat(
        None, TEXT, "The system message of chats that have none. Implies --chat."
    )
    num_return_sequences: int = _decoding(1, SIZE, "Samples for each prompt.")
    json_schema: Optional[object] = _form(None, SCHEMA, "Write only JSON that this schema allows.")
    regex: Optional[str] = _form(None, TEXT, "Write only text that matches this as a whole.")
    choices: Tuple[str, ...] = _form(
        (), CHOICES, "Write one of these. To keep commas and spaces, repeat the flag."
    )
    batch_size: int = _prompts(8, SIZE, "Prompts decoded together.")
    json: bool = _prompts(False, BOOLEAN, "Print one line of JSON for each prompt.")


@dataclass(frozen=True)
class ServeSettings(ModelSettings, _Drafting, _Caching, _Quantizing, _Templated):
    """The settings of `podtune serve`."""

    host: str = _server("127.0.0.1", HOST, "Where to listen. 0.0.0.0 is open to the network.")
    port: int = _server(8000, PORT, "The port to listen on; 0 takes a free one.")
    api_key: Optional[str] = _server(
        None, KEY, f"The key that clients must send. Default: ${KEY_VARIABLE}, or none."
    )
    batch_size: int = _server(8, SIZE, "Sequences decoded together.")
    max_queue: int = _server(256, COUNT, "Sequences that may wait. Further requests get 429.")


@dataclass(frozen=True)
class PlanSettings(FinetuneSettings, _Caching, _Quantizing):
    """The settings of `podtune plan`: those of the job, which needs no data or output yet."""

    job: str = _plan(
        "finetune", one_of("finetune", "evaluate", "generate"), "The command to plan for."
    )
    num_beams: Optional[int] = _plan(None, SIZE, "With --job generate. Default: the model's, or 1.")
    shape: Optional[str] = _plan(None, PATH, "A config.json to plan from, in place of --model's.")
    json: bool = _plan(False, BOOLEAN, "Print the plan as JSON.")

    def _require_paths(self) -> None:
        """Skip the check: `plan` needs no --data or --output."""


@dataclass(frozen=True)
class VerifySettings(ModelSettings):
    """The settings of `podtune verify`."""

    sequence_length: Optional[int] = _check(None, LENGTH, "Tokens to compare on.")
    json: bool = _check(False, BOOLEAN, "Print the differences as JSON.")


@dataclass(frozen=True)
class ConvertSettings(ModelSettings, _Quantizing, _Templated):
    """The settings of `podtune convert`. It runs no model, so it ignores the device's."""

    output: str = _result(None, PATH, "A new or empty folder for the model, or NAME.gguf.")
    save_precision: Optional[str] = _result(
        None, one_of(*_PRECISIONS), "Precision of the new model. Default: the source's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.output, "--output", "a new folder for the model")


def _require(value: Optional[str], flag: str, what: str) -> None:
    if value is None:
        raise InputError(f"{flag} is missing. Give {what}.")
