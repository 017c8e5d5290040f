"""The settings of every command."""

from .declared import (
    DEFAULT_NEW_TOKENS,
    CompareSettings,
    ConvertSettings,
    DataSettings,
    DecodingSettings,
    EvaluateSettings,
    FinetuneSettings,
    GenerateSettings,
    ModelSettings,
    PlanSettings,
    ServeSettings,
    SourceSettings,
    VerifySettings,
)
from .resolving import PathLike, resolve
from .suggestions import suggest

__all__ = [
    "DEFAULT_NEW_TOKENS",
    "CompareSettings",
    "ConvertSettings",
    "DataSettings",
    "DecodingSettings",
    "EvaluateSettings",
    "FinetuneSettings",
    "GenerateSettings",
    "ModelSettings",
    "PathLike",
    "PlanSettings",
    "ServeSettings",
    "SourceSettings",
    "VerifySettings",
    "resolve",
    "suggest",
]
