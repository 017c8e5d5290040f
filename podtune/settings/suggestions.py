"""Say which setting or command an unknown name may have meant."""

from difflib import SequenceMatcher
from typing import Iterable, List

_MOST_SUGGESTED, _MOST_LISTED = 3, 15
_SIMILAR, _AS_SIMILAR = 0.65, 0.05  # The least likeness, and how far it may lie below the best.
_WHOLE_BATCH = "It counts the rows of a whole update, and gradients are accumulated to reach it."
#: Our setting, what Transformers, PEFT or TRL call it, and how ours differs.
_ELSEWHERE = [
    ("model", "model_name_or_path pretrained_model_name_or_path model_name model_id", ""),
    ("revision", "model_revision", ""),
    ("tokenizer", "tokenizer_name processing_class", ""),
    ("base_model", "base_model_name_or_path", ""),
    (
        "data",
        "train_file train_dataset dataset dataset_name data_files",
        "It takes files, records or a Hub name.",
    ),
    ("eval_data", "validation_file eval_dataset do_eval", "It takes data."),
    ("eval_fraction", "validation_split_percentage test_size", "It is a share, such as 0.05."),
    ("eval_every", "eval_steps eval_strategy evaluation_strategy", "It counts steps."),
    ("output", "output_dir", ""),
    ("overwrite", "overwrite_output_dir", ""),
    ("resume", "resume_from_checkpoint", "It finds the newest checkpoint by itself."),
    ("save_every", "save_steps save_strategy", "It counts steps."),
    ("keep_checkpoints", "save_total_limit", ""),
    ("tensorboard", "report_to logging_dir logging_steps", "metrics.jsonl always has every step."),
    ("steps", "max_steps max_train_steps", ""),
    ("epochs", "num_train_epochs num_epochs", ""),
    ("batch_size", "gradient_accumulation_steps", _WHOLE_BATCH),
    ("batch_size", "per_device_train_batch_size train_batch_size", _WHOLE_BATCH),
    ("batch_size", "per_device_eval_batch_size", ""),
    ("sequence_length", "block_size max_seq_length max_length", ""),
    ("max_new_tokens", "max_length max_tokens", "It leaves out the prompt."),
    ("min_new_tokens", "min_length", "It leaves out the prompt."),
    ("temperature", "do_sample", "Any value above 0 samples."),
    ("stop", "stop_strings stop_sequences", ""),
    ("recompute", "gradient_checkpointing", ""),
    ("precision", "bf16 fp16 dtype torch_dtype mixed_precision", "It takes a name, as bfloat16."),
    ("quantize", "load_in_8bit load_in_4bit quantization_config", "It takes int8 or int4."),
    ("device", "device_map use_cpu no_cuda", ""),
    ("tp", "tp_size tensor_parallel_size", ""),
    ("instances", "nproc_per_node num_processes", ""),
    ("learning_rate", "lr", ""),
    ("schedule", "lr_scheduler_type", ""),
    ("warmup_steps", "warmup_ratio num_warmup_steps", "It counts steps."),
    ("lora_rank", "lora_r r use_peft peft_config", ""),
    ("lora_targets", "target_modules lora_target_modules", ""),
]


def suggest(name: str, known: Iterable[str], command: str = "COMMAND") -> str:
    """Return "Did you mean ...?", or else the known names if they are few, or where they are."""
    spelt = {each.lstrip("-"): each for each in known}
    word = name.lstrip("-").lower().replace("-", "_")
    for ours, theirs, difference in _ELSEWHERE:
        if ours in spelt and word in theirs.split():
            return f"Did you mean {spelt[ours]}? {difference}".rstrip()
    nearest = [spelt[each] for each in _nearest(word, list(spelt))[:_MOST_SUGGESTED]]
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    if len(spelt) <= _MOST_LISTED:
        return f"Choose from {', '.join(spelt.values())}."
    return f"`podtune {command} --help` lists them all."


def _nearest(word: str, names: List[str]) -> List[str]:
    """Return the names that are spelt most like the word, or contain it, or have its initials."""
    likeness = {name: SequenceMatcher(None, name, word).ratio() for name in names}
    least = max(_SIMILAR, max(likeness.values()) - _AS_SIMILAR)
    names = sorted(names, key=likeness.__getitem__, reverse=True)
    return (
        [name for name in names if likeness[name] >= least]
        or [name for name in names if len(word) > 2 and word in name]
        or [name for name in names if word == "".join(part[0] for part in name.split("_"))]
    )
