"""Result types that several families of ops share."""

from typing import Any, Callable, List

import numpy as np

from ..ir import dtypes
from ..ir.graph import ProgramError, Shape, Spec


def like_first(first: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
    return [first]


def declared(*operands: Spec, specs: List[Spec], **attrs: Any) -> List[Spec]:
    return specs


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ProgramError(f"The shapes {shapes} do not broadcast together.") from None


def require_one_dtype(*operands: Spec) -> None:
    if len({operand.dtype for operand in operands}) > 1:
        given = " and ".join(operand.dtype.name for operand in operands)
        raise ProgramError(f"PopXL never promotes: cast one of {given} with ops.cast.")


def shared_meta_shape(*operands: Spec) -> Shape:
    meta_shapes = {operand.meta_shape for operand in operands if operand.meta_shape}
    if len(meta_shapes) > 1:
        raise ProgramError(
            f"Shards of tensors of different shapes, {sorted(meta_shapes)}, cannot be combined. "
            "Gather them first, with replicated_all_gather."
        )
    return meta_shapes.pop() if meta_shapes else ()


def elementwise(*operands: Spec, **attrs: Any) -> List[Spec]:
    require_one_dtype(*operands)
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return [Spec(shape, operands[0].dtype, shared_meta_shape(*operands))]


def of_numbers(infer: Callable[..., List[Spec]]) -> Callable[..., List[Spec]]:
    """Wrap the rule `infer`, so that it refuses bools."""

    def checked(first: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
        if first.dtype is dtypes.bool:
            raise ProgramError(f"This op computes with numbers: cast {first} with ops.cast.")
        return infer(first, *others, **attrs)

    return checked


def floating(first: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
    if not first.dtype.is_floating_point:
        raise ProgramError(f"This op computes in floating point: cast {first} with ops.cast.")
    return [first]


def predicate(*operands: Spec) -> List[Spec]:
    (spec,) = elementwise(*operands)
    return [Spec(spec.shape, dtypes.bool, spec.meta_shape)]
