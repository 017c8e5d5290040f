"""Read PEFT's `adapter_config.json`, and refuse the options that we do not implement."""

import json
import math
import re
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

from podtune.errors import InputError

FILE = "adapter_config.json"

#: These bear on training or bookkeeping, or say what the tensors themselves show.
_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "merge_weights"),
    *("lora_dropout", "velora_config", "fan_in_fan_out", "bias", "lora_bias"),
    # Each of these acts only through another option or tensor, which is judged in its place.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
#: PEFT's other initialisations change the base model too, each time that the adapter is loaded.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_ALL_LINEAR = "all-linear"
_ADVICE = "Merge it with PEFT's merge_and_unload, save that model, and pass it as --model."


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except (re.error, OverflowError, RecursionError):
        return False


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


def _is_token_ids(value: Any) -> bool:
    lists = value.values() if isinstance(value, dict) else [value]
    return all(_list_of(int)(ids) and min(ids, default=0) >= 0 for ids in lists)


def _by_pattern(allows: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda table: (
        isinstance(table, dict)
        and all(_is_pattern(f"({key})") and allows(table[key]) for key in table)
    )


_MODULES = ("a list of names or a regular expression", lambda v: _is_pattern(v) or _list_of(str)(v))
_TEXT = ("text", lambda value: isinstance(value, str))
_SWITCH = ("true or false", lambda value: isinstance(value, bool))
_KINDS: Dict[str, Tuple[str, Callable[[Any], bool]]] = {
    "base_model_name_or_path": _TEXT,
    "revision": _TEXT,
    "r": ("a whole number of 1 or more", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "rank_pattern": ("ranks by regular expression", _by_pattern(_is_rank)),
    "alpha_pattern": ("numbers by regular expression", _by_pattern(_is_number)),
    "use_rslora": _SWITCH,
    "use_dora": _SWITCH,
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "modules_to_save": ("a list of names", _list_of(str)),
    "trainable_token_indices": ("a list of token ids, or such lists by module", _is_token_ids),
    "layers_to_transform": ("a number or several", lambda v: type(v) is int or _list_of(int)(v)),
    "layers_pattern": ("a name or several", lambda v: isinstance(v, str) or _list_of(str)(v)),
}


class AdapterOptions:
    """Which modules an adapter changes, and how strongly. Modules go by their dotted paths."""

    def __init__(self, name: str, content: Mapping[str, Any]) -> None:
        given = {key: value for key, value in content.items() if value is not None}
        _refuse_unimplemented(name, given)
        for key, (kind, allows) in _KINDS.items():
            if key in given and not allows(given[key]):
                raise InputError(
                    f"In the {FILE} of {name}, {key} must be {kind}, not {_shown(given[key])}."
                )
        self._given = given
        self.base: Optional[str] = given.get("base_model_name_or_path") or None
        self.revision: Optional[str] = given.get("revision") or None
        self.is_dora: bool = given.get("use_dora", False)
        self.has_tokens = bool(given.get("trainable_token_indices"))

    def rank(self, module: str) -> int:
        return self._for_module(module, "rank_pattern", self._given.get("r", 8))

    def alpha(self, module: str) -> float:
        """Return the alpha for which the module's scale is alpha / rank, with rsLoRA too."""
        alpha = self._for_module(module, "alpha_pattern", self._given.get("lora_alpha", 8))
        return alpha * math.sqrt(self.rank(module)) if self._given.get("use_rslora") else alpha

    def targets(self, module: str, is_in_block: bool) -> Optional[bool]:
        """Return whether the module is adapted, or None if that is left to PEFT's defaults."""
        wanted = self._given.get("target_modules")
        if self._given.get("ensure_weight_tying") and not is_in_block:
            return None  # PEFT adapts whatever is tied to a target, and drops it from the list.
        if _matches(self._given.get("exclude_modules", []), module) or self.replaces(module):
            return False
        if wanted is None:
            return None
        if isinstance(wanted, str):
            return is_in_block if wanted.lower() == _ALL_LINEAR else _matches(wanted, module)
        return module in wanted or (_matches(wanted, module) and self._is_in_layers(module))

    def replaces(self, module: str) -> bool:
        """Return whether the adapter stores a whole copy of the module, or of its parent."""
        return any(f"{name}." in f"{module}." for name in self._given.get("modules_to_save", []))

    def token_ids(self, module: str) -> List[int]:
        """Return the tokens whose rows the adapter stores for a module, in their stored order."""
        listed = self._given.get("trainable_token_indices", [])
        if isinstance(listed, list):
            return listed
        return next((ids for name, ids in listed.items() if ends_with_any(module, [name])), [])

    def _is_in_layers(self, module: str) -> bool:
        layers = self._given.get("layers_to_transform", [])
        if layers == []:
            return True
        numbers = [int(part) for part in module.split(".") if part.isdigit()]
        return bool(numbers) and numbers[0] in (layers if isinstance(layers, list) else [layers])

    def _for_module(self, module: str, option: str, default: Any) -> Any:
        table = self._given.get(option, {})
        return next((table[k] for k in table if re.fullmatch(rf"(.*\.)?({k})", module)), default)


def ends_with_any(module: str, names: List[str]) -> bool:
    return any(f".{module}".endswith(f".{name}") for name in names)


def _matches(wanted: Any, module: str) -> bool:
    if isinstance(wanted, str):
        return re.fullmatch(wanted, module) is not None
    return ends_with_any(module, wanted)


def _refuse_unimplemented(name: str, given: Mapping[str, Any]) -> None:
    if "peft_type" not in given:
        raise InputError(f"The {FILE} of {name} has no peft_type, so it is not one of PEFT's.")
    if given["peft_type"] != "LORA":
        raise InputError(
            f"{name} has the peft_type {_shown(given['peft_type'])}, but only LORA is implemented. "
            f"If PEFT can merge that kind, save the merged model and pass it as --model."
        )
    if given.get("task_type") not in _TASKS:
        raise InputError(
            f"{name} has the task_type {_shown(given['task_type'])}, but podtune runs only models "
            "that write text: CAUSAL_LM and SEQ_2_SEQ_LM."
        )
    known = {"peft_type", "task_type", *_KINDS, *_WITHOUT_EFFECT}
    known |= {"init_lora_weights"} if given.get("init_lora_weights") in _PLAIN_INITS else set()
    # Each release of PEFT adds options, and writes them out even where they are off.
    refused = [f"{key} to {_shown(given[key])}" for key in given if key not in known and given[key]]
    if refused:
        raise InputError(
            f"The {FILE} of {name} sets {' and '.join(refused)}, which podtune does not implement. "
            f"{_ADVICE}"
        )


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
