"""Every setting, declared once. Flags, YAML keys and Python keywords all derive from here."""

from .base import EXCLUSIVE, LOCAL, LORA_OPTIONS, MODEL_NAMES, Settings
from .data import DataSettings
from .evaluating import EvaluateSettings
from .flags import GROUPS
from .generating import (
    DEFAULT_NEW_TOKENS,
    KEY_VARIABLE,
    DecodingSettings,
    GenerateSettings,
    ServeSettings,
)
from .model import ModelSettings, SourceSettings
from .tools import CompareSettings, ConvertSettings, VerifySettings
from .training import FinetuneSettings, PlanSettings

__all__ = [
    "DEFAULT_NEW_TOKENS",
    "EXCLUSIVE",
    "GROUPS",
    "KEY_VARIABLE",
    "LOCAL",
    "LORA_OPTIONS",
    "MODEL_NAMES",
    "CompareSettings",
    "ConvertSettings",
    "DataSettings",
    "DecodingSettings",
    "EvaluateSettings",
    "FinetuneSettings",
    "GenerateSettings",
    "ModelSettings",
    "PlanSettings",
    "ServeSettings",
    "Settings",
    "SourceSettings",
    "VerifySettings",
]
