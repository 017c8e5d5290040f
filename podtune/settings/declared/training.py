"""The settings of `finetune`, and of `plan`, which takes them all."""

from dataclasses import dataclass, replace
from typing import Optional, Tuple, Union

from podtune.errors import InputError
from podtune.place import is_first_process
from podtune.settings.kinds import (
    AMOUNT,
    BELOW_ONE,
    BOOLEAN,
    CHOICES,
    COUNT,
    EPSILON,
    FRACTION,
    NAMES,
    PATH,
    POSITIVE,
    SIZE,
    SOURCE,
    one_of,
)

from . import flags
from .base import LORA_OPTIONS, PRECISIONS, require
from .data import DataSettings
from .model import Caching, ModelSettings, Quantizing


@dataclass(frozen=True)
class FinetuneSettings(Quantizing, ModelSettings, DataSettings):
    """The settings of `podtune finetune`."""

    from_scratch: bool = flags.model(
        False, BOOLEAN, "Start from random weights, with the config and tokenizer of --model."
    )
    word_vectors: Optional[str] = flags.model(
        None, PATH, "With --from_scratch, a text file of vectors to start the embeddings from."
    )
    add_tokens: Tuple[str, ...] = flags.model(
        (), CHOICES, "New tokens to learn. To keep commas and spaces, repeat the flag."
    )
    output: str = flags.run(None, PATH, "A new or empty folder for the results.")
    overwrite: bool = flags.run(
        False, BOOLEAN, "Replace the run in --output once this one is done."
    )
    resume: bool = flags.run(False, BOOLEAN, "Continue the run in --output, if there is one.")
    save_every: Optional[int] = flags.run(
        None, SIZE, "Steps between checkpoints. Default: one every 30 minutes, and at the end."
    )
    keep_checkpoints: int = flags.run(2, SIZE, "How many of the newest checkpoints stay.")
    steps: Optional[int] = flags.run(None, SIZE, "Updates to make, in place of --epochs.")
    epochs: Optional[int] = flags.run(None, SIZE, "Passes over the data. Default: 3.")
    batch_size: int = flags.run(4, SIZE, "Rows in one update, or pairs of preferences.")
    micro_batch_size: Optional[int] = flags.memory(
        None, SIZE, "Rows computed at once. Default: as many as make about 1,024 tokens."
    )
    micro_batches_per_pass: Optional[int] = flags.memory(
        None, SIZE, "Micro-batches for each load of the weights. Default: 1, more with offload."
    )
    recompute: Optional[bool] = flags.memory(
        None, BOOLEAN, "Save memory by computing activations twice. Default: if memory needs it."
    )
    sequence_parallel: bool = flags.memory(
        False, BOOLEAN, "Between split regions, each replica holds only its share of the tokens."
    )
    attention_serialisation: int = flags.memory(
        1, SIZE, "Attend in this many pieces. Saves memory on IPUs."
    )
    save_precision: str = flags.run("float32", one_of(*PRECISIONS), "Precision of the saved model.")
    tensorboard: bool = flags.run(False, BOOLEAN, "Also log to tensorboard/ in --output.")
    dry_run: bool = flags.run(False, BOOLEAN, "Show the data and the plan, and stop.")
    quiet: bool = flags.run(False, BOOLEAN, "Print only warnings, errors and the result.")
    eval_data: Union[str, Tuple[str, ...], None] = flags.validation(
        None, SOURCE, "Data to validate on, read like --data."
    )
    eval_fraction: Optional[float] = flags.validation(
        None, FRACTION, "Hold out this share of --data, in whole groups of equal prompts."
    )
    eval_every: Optional[int] = flags.validation(
        None, SIZE, "Steps between validations. Default: once an epoch, at most 10 times a run."
    )
    keep_best: bool = flags.validation(
        True, BOOLEAN, "Keep best/, from the step with the lowest validation loss."
    )
    patience: Optional[int] = flags.validation(
        None, SIZE, "Stop after this many validations in a row with no lower loss."
    )
    lora_rank: int = flags.lora(0, COUNT, "Train an adapter of this rank; 0 trains every weight.")
    lora_alpha: Optional[float] = flags.lora(
        None, POSITIVE, "Scales the adapter by alpha / rank. Default: twice the rank."
    )
    lora_targets: Tuple[str, ...] = flags.lora(
        (),
        NAMES,
        "As in q_proj,v_proj. Default: all linears. embed_tokens and lm_head train whole.",
    )
    lora_dropout: float = flags.lora(0.0, BELOW_ONE, "Dropout on the adapter's input.")
    learning_rate: Optional[float] = flags.optimiser(
        None,
        AMOUNT,
        "The rate after the warm-up. Default: 5e-5, or 2e-4 with LoRA; for DPO, 1e-6 or 1e-5.",
    )
    warmup_steps: int = flags.optimiser(0, COUNT, "Steps over which the rate rises from 0.")
    schedule: str = flags.optimiser(
        "linear", one_of("constant", "linear", "cosine"), "How the rate then falls to 0."
    )
    weight_decay: float = flags.optimiser(0.0, AMOUNT, "Not applied to biases and norms.")
    max_grad_norm: float = flags.optimiser(
        1.0, AMOUNT, "Clip gradients to this norm; 0 never clips."
    )
    dropout: Optional[float] = flags.optimiser(
        None, BELOW_ONE, "One rate for every dropout in the model. Default: its own."
    )
    dpo_beta: float = flags.optimiser(
        0.1, POSITIVE, "For preferences: higher keeps the model closer to where it began."
    )
    adam_beta1: float = flags.optimiser(0.9, BELOW_ONE, "Decay of the gradient's mean.")
    adam_beta2: float = flags.optimiser(0.999, BELOW_ONE, "Decay of the gradient's mean square.")
    adam_epsilon: float = flags.optimiser(1e-8, EPSILON, "Added to the update's denominator.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_paths()
        self._refuse_useless_flags()

    @property
    def peak_learning_rate(self) -> float:
        default = 2e-4 if self.lora_rank else 5e-5
        return default if self.learning_rate is None else self.learning_rate

    def _for_preferences(self) -> "FinetuneSettings":
        """Fill in DPO's defaults. Dropout would set the model apart from its own reference."""
        rate = (
            (1e-5 if self.lora_rank else 1e-6) if self.learning_rate is None else self.learning_rate
        )
        return replace(self, learning_rate=rate, dropout=self.dropout or 0.0)

    @property
    def validates(self) -> bool:
        return self.eval_data is not None or self.eval_fraction is not None

    @property
    def _trains(self) -> bool:
        return True

    @property
    def keeps_best(self) -> bool:
        return self.keep_best and self.validates

    def _require_paths(self) -> None:
        self._require_data()
        if is_first_process():
            require(self.output, "--output", "a new folder for the results")

    def _refuse_useless_flags(self) -> None:
        for name in LORA_OPTIONS:
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"--{name} does nothing without LoRA. Add --lora_rank 8, say.")
        if self.quantize != "none" and not self.lora_rank and self._trains:
            raise InputError(
                "Quantised weights cannot be trained. Add --lora_rank 8, say, to train an adapter "
                "beside them."
            )
        for name in ("eval_every", "patience"):
            if getattr(self, name) and not self.validates:
                raise InputError(
                    f"--{name} has nothing to score. Add --eval_data or --eval_fraction."
                )
        if self.word_vectors and not self.from_scratch:
            raise InputError("--word_vectors start a new model's embeddings. Add --from_scratch.")
        if self.from_scratch and self.lora_rank:
            raise InputError(
                "--lora_rank would freeze the random weights of --from_scratch. Give one of them."
            )


@dataclass(frozen=True)
class PlanSettings(FinetuneSettings, Caching):
    """The settings of `podtune plan`: those of the job, which needs no data or output yet."""

    job: str = flags.plan(
        "finetune", one_of("finetune", "evaluate", "generate"), "The command to plan for."
    )
    num_beams: Optional[int] = flags.plan(
        None, SIZE, "With --job generate. Default: the model's, or 1."
    )
    shape: Optional[str] = flags.plan(
        None, PATH, "A config.json to plan from, in place of --model's."
    )
    json: bool = flags.plan(False, BOOLEAN, "Print the plan as JSON.")

    @property
    def _trains(self) -> bool:
        """Without LoRA, a plan to train ignores --quantize."""
        return False

    def _require_paths(self) -> None:
        """Skip the check: `plan` needs no --data or --output."""
