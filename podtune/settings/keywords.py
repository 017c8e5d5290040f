"""The settings as keywords, for type checkers and editors. A test keeps them in step."""

from typing import Literal, Optional, Sequence, Sized, TypedDict, Union

from podtune.settings import PathLike

_Precision = Literal["float32", "bfloat16", "float16"]
_Texts = Union[str, Sequence[str]]
_Data = Union[PathLike, Sized]  # A list of paths or of records, a DataFrame or a Dataset.


class _Origin(TypedDict, total=False):
    revision: Optional[str]
    tokenizer: Optional[PathLike]
    base_model: Optional[PathLike]


class _Source(_Origin, total=False):
    model: PathLike


class _Device(TypedDict, total=False):
    tp: int
    dp: int
    instances: Optional[int]
    device: Literal["auto", "cpu", "cuda", "ipu_model", "ipu_hw"]
    precision: Literal["auto", _Precision]
    offload: Literal["auto", "none", "host", "disk"]
    scratch_dir: Optional[PathLike]
    kernels: Literal["auto", "plain"]
    seed: int
    ipus: Optional[int]
    ipu_memory: float
    remote_memory: Optional[float]
    half_partials: bool
    remote_code_load: bool


class _Quantizing(TypedDict, total=False):
    quantize: Literal["none", "int8", "int4"]


class _Templated(TypedDict, total=False):
    chat_template: Optional[PathLike]


class _Reading(_Templated, total=False):
    encoding: Optional[str]
    prompt_format: Optional[str]
    completion_format: Optional[str]
    text_split: Literal["file", "paragraph", "line"]
    skip_rows: _Texts
    append_eos: bool
    sequence_length: Optional[int]


class _OnData(_Source, _Device, _Reading, total=False):
    data: _Data
    max_examples: Optional[int]
    batch_size: int
    micro_batch_size: Optional[int]


class _Decoding(TypedDict, total=False):
    max_new_tokens: Optional[int]
    min_new_tokens: Optional[int]
    stop: _Texts
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: Optional[float]
    no_repeat_ngram_size: Optional[int]
    num_beams: Optional[int]
    length_penalty: Optional[float]
    early_stopping: Optional[bool]
    presence_penalty: float
    frequency_penalty: float
    json_schema: Optional[object]
    regex: Optional[str]
    choices: _Texts


class EvaluateKeywords(_OnData, _Decoding, _Quantizing, total=False):
    metrics: _Texts
    predictions: Optional[PathLike]
    max_context: Optional[int]
    tasks: _Texts
    include_path: Optional[PathLike]
    num_fewshot: Optional[int]
    limit: Optional[int]


class FinetuneKeywords(_OnData, _Quantizing, total=False):
    from_scratch: bool
    word_vectors: Optional[PathLike]
    add_tokens: _Texts
    output: PathLike
    overwrite: bool
    resume: bool
    save_every: Optional[int]
    keep_checkpoints: int
    steps: Optional[int]
    epochs: Optional[int]
    micro_batches_per_pass: Optional[int]
    recompute: Optional[bool]
    sequence_parallel: bool
    attention_serialisation: int
    save_precision: _Precision
    tensorboard: bool
    dry_run: bool
    quiet: bool
    eval_data: Optional[_Data]
    eval_fraction: Optional[float]
    eval_every: Optional[int]
    keep_best: bool
    patience: Optional[int]
    lora_rank: int
    lora_alpha: Optional[float]
    lora_targets: _Texts
    lora_dropout: float
    learning_rate: Optional[float]
    warmup_steps: int
    schedule: Literal["constant", "linear", "cosine"]
    weight_decay: float
    max_grad_norm: float
    dropout: Optional[float]
    dpo_beta: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float


class PlanKeywords(FinetuneKeywords, total=False):
    job: Literal["finetune", "evaluate", "generate"]
    num_beams: Optional[int]
    shape: Optional[PathLike]
    max_context: Optional[int]


class VerifyKeywords(_Source, _Device, total=False):
    sequence_length: Optional[int]


class ConvertKeywords(_Source, _Device, _Reading, _Quantizing, total=False):
    output: PathLike
    save_precision: Optional[_Precision]
    calibration_data: Optional[_Data]
    calibration_tokens: int


class LoadKeywords(_Origin, _Device, _Decoding, _Quantizing, _Templated, total=False):
    chat: bool
    system: Optional[str]
    batch_size: int
    max_context: Optional[int]
    num_return_sequences: int
    draft: Optional[Literal["ngram"]]
    draft_model: Optional[PathLike]
    draft_tokens: Optional[int]
