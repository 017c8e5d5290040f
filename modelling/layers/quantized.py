"""The name under which the planner imports `QuantizedPart`."""

from .projection import QuantizedPart as Part

__all__ = ["Part"]
