"""Errors for PyTorch idioms that PopXL's tensors lack. Each says what to write instead."""

import functools
from typing import TYPE_CHECKING, Any, Callable, NoReturn, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])

_INSTEAD = {
    **{name: f"ops.cast(t, popxl.{name})" for name in ("half", "float", "bool")},
    **dict.fromkeys(["to", "type", "astype", "int", "long"], "ops.cast(t, dtype)"),
    **dict.fromkeys(["view", "unsqueeze"], "t.reshape(shape)"),
    **dict.fromkeys(["dim", "ndim"], "t.rank"),
    **dict.fromkeys(["item", "numpy", "tolist"], "ops.host_store(stream, t)"),
    "clamp": "ops.clip(t, min, max)",
    "clone": "ops.identity(t)",
    "masked_fill": "ops.where(mask, value, t)",
    "numel": "t.nelms",
    "permute": "t.transpose(permutation)",
    "size": "t.shape",
}


def _refused(what: str, instead: str) -> Any:
    def refuse(*operands: Any, **options: Any) -> NoReturn:
        raise TypeError(f"A PopXL tensor does not support {what}. Use {instead}.")

    return refuse


class TorchHabits:
    __lt__ = __gt__ = _refused("< or >", "ops.greater(larger, smaller)")
    __le__ = __ge__ = _refused("<= or >=", "~ops.greater(smaller, larger)")
    __floordiv__ = __rfloordiv__ = _refused("//", "/ for integers, or ops.floor(a / b)")
    __rpow__ = _refused("being a number's exponent", "popxl.constant(base, t.dtype) ** t")
    __abs__ = _refused("abs()", "ops.abs(t)")
    __iter__ = _refused("iteration", "ops.split(t, len(t))")
    __contains__ = _refused("`in`", "ops.equal(t, value)")
    __float__ = __int__ = __array__ = _refused(
        "conversion to host data", "ops.host_store(stream, t), and read the stream after a run"
    )
    __setitem__ = _refused("item assignment", "ops.dynamic_update_, ops.scatter or ops.where")

    if not TYPE_CHECKING:  # or a type checker would accept every attribute

        def __getattr__(self, name):
            from . import ops

            is_op = name[0] != "_" and callable(getattr(ops, name, None))
            instead = _INSTEAD.get(name, f"ops.{name}(t, ...)" if is_op else "")
            advice = f" Use {instead}." if instead else ""
            raise AttributeError(f"A PopXL tensor has no attribute {name!r}.{advice}")


def one_sequence(method: _Method) -> _Method:
    """Make a method that takes one tuple refuse separate items, which PyTorch accepts."""

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            what = "a permutation of all axes" if "transpose" in method.__name__ else repr(args)
            raise TypeError(f"{method.__name__} takes one tuple: {what}.")
        return method(self, *args, **kwargs)

    return cast(_Method, checked)
