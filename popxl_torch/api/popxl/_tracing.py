"""Trace a Python function into the current graph, turning its tensor arguments into inputs."""

import inspect
from typing import Any, Callable, Dict, Iterable, Tuple, get_args, get_origin

from popxl_torch.engine.ir.notices import warn

from .module import Module
from .tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output


def traced_function(fn: Any) -> Callable[..., Any]:
    function = fn.build if isinstance(fn, Module) else fn
    if not callable(function) or not hasattr(function, "__qualname__"):
        raise TypeError(
            f"A graph is made from a function or a popxl.Module, not from {fn!r}. "
            "Give create_graph the function itself, followed by all of its arguments."
        )
    return function


def graph_name(fn: Any) -> str:
    named = type(fn) if isinstance(fn, Module) else traced_function(fn)
    return named.__qualname__.replace(".<locals>", "")


def trace(fn: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
    function = traced_function(fn)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"The arguments do not fit {function.__qualname__}: {error}") from None
    bound.apply_defaults()
    for name, argument in bound.arguments.items():
        bound.arguments[name] = _with_inputs(signature.parameters[name], argument)
    result = fn(*bound.args, **bound.kwargs)

    outputs = [] if result is None else [result] if isinstance(result, Tensor) else result
    outputs = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    for output in outputs:
        if not isinstance(output, Tensor):
            raise ValueError(f"{function.__qualname__} must return tensors, not {output!r}.")
        graph_output(output)


def _with_inputs(parameter: inspect.Parameter, argument: Any) -> Any:
    annotation = parameter.annotation
    by_ref = annotation is TensorByRef
    if isinstance(annotation, str) and "TensorByRef" in annotation:
        warn(
            f"{parameter.name} is passed by value, because its annotation is only the text "
            f"{annotation!r}. Remove the quotes, or `from __future__ import annotations`."
        )

    def as_input(name: str, like: Any) -> Tensor:
        return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)

    if isinstance(argument, (Tensor, TensorSpec)):
        return as_input(parameter.name, argument)
    if parameter.kind is parameter.VAR_KEYWORD and _holds_tensors(parameter, argument.values()):
        return {key: as_input(key, item) for key, item in argument.items()}
    if isinstance(argument, (list, tuple)) and _holds_tensors(parameter, argument):
        if get_origin(annotation) in (list, tuple) and get_args(annotation)[:1] == (TensorByRef,):
            by_ref = True
            warn(
                f"The SDK takes the list {parameter.name} by reference only while `typing` still "
                "caches its annotation, and loses the writes after that. Take the tensors as "
                f"`*{parameter.name}: popxl.TensorByRef`, or drop the annotation and call "
                "set_parent_input_modified."
            )
        return [as_input(f"{parameter.name}_{i}", item) for i, item in enumerate(argument)]
    return argument


def _holds_tensors(parameter: inspect.Parameter, items: Iterable[Any]) -> bool:
    kinds = {isinstance(item, (Tensor, TensorSpec)) for item in items}
    if len(kinds) > 1:
        raise TypeError(
            f"The argument {parameter.name} mixes tensors with other values. "
            "Pass them as separate arguments."
        )
    return kinds == {True}
