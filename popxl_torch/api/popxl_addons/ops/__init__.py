"""Operations beyond those of `popxl.ops`. As an attribute, `cross_entropy` is the function."""

from .cross_entropy import cross_entropy, cross_entropy_with_grad
from .streams import host_load, host_store
