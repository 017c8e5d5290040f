"""The line with which a job names its model and where that runs."""

from modelling import ModelConfig
from podtune.console import printable
from podtune.device import Device
from podtune.settings import ModelSettings


def describe_model(settings: ModelSettings, config: ModelConfig, device: Device) -> str:
    copies = f" and dp {settings.dp}" if settings.dp > 1 else ""
    weights = f" with int{config.weight_bits} weights" if config.weight_bits else ""
    return printable(
        f"Model  {settings.model} ({config.family.name}) on {device.name} "
        f"in {device.precision}{weights} at tp {settings.tp}{copies}"
    )
