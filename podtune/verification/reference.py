"""Transformers' own model in float32, with only one layer's weights in memory at a time.

Its modules take the file's tensors by their own names, so none of our mappings is involved.
"""

import functools
import math
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

from podtune.errors import InputError
from podtune.files.names import LM_HEAD
from podtune.files.weights import Reader


class Result(NamedTuple):
    """Activations are (tokens, hidden). The first layer takes ids, and the last gives losses."""

    output: Tensor
    input_gradient: Optional[Tensor]
    weight_gradients: Dict[str, Tensor]  # by their names in the file


class Reference:
    """One pass forwards and backwards. Its layers are the embeddings, blocks, norm and head."""

    def __init__(
        self, hf_config: Mapping[str, Any], head: str, read: Reader, sequences: Tensor
    ) -> None:
        """`head` is the file's name for the head's weight."""
        self._model, self._read, self._sequences = _without_weights(hf_config), read, sequences
        self._names = {
            id(parameter): head if name == LM_HEAD else name
            for name, parameter in self._model.named_parameters()
        }
        self._leaves: Dict[str, nn.Parameter] = {}
        self._rounding: Optional[torch.dtype] = None
        self._noise = torch.Generator().manual_seed(0)
        for module in self._model.modules():
            if dict(module.named_parameters(recurse=False)):
                module.forward = functools.partial(self._with_weights, module, module.forward)
        self._forward()
        self._backward()

    def compute_logits(self) -> Tensor:
        """(sequences, length, vocabulary), from the whole model's own `forward`."""
        with torch.no_grad():
            return self._model(input_ids=self._sequences, use_cache=False).logits

    def compute_layer(self, index: int) -> Result:
        """One layer again, on the input and the gradient that it had."""
        x = self.inputs[index].detach().requires_grad_(index > 0)
        with torch.enable_grad():
            output = self._replays[index](x).flatten(0, 1)
        output.backward(self.output_gradients[index])
        leaves, self._leaves = self._leaves, {}
        of_weights = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return Result(output.detach(), None if x.grad is None else x.grad.flatten(0, 1), of_weights)

    @contextmanager
    def disturbed(self, precision: str) -> Iterator[None]:
        """Rounds each module's weights to a precision, and moves its input by about as much."""
        self._rounding = getattr(torch, precision)
        try:
            yield
        finally:
            self._rounding = None

    def _forward(self) -> None:
        """Runs the whole model, and notes how it calls each layer, to call it so again."""
        parts = list(self._model.base_model.children())
        tables = [part for part in parts if isinstance(part, nn.Embedding)]
        blocks = next(part for part in parts if isinstance(part, nn.ModuleList))
        norm = [part for part in parts if isinstance(part, nn.LayerNorm)][-1]
        head = self._model.get_output_embeddings()
        calls: Dict[nn.Module, Tuple[Tensor, Callable[[Tensor], Tensor]]] = {}

        def note(module: nn.Module, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
            others = dict(kwargs)
            x = args[0] if args else others.pop("hidden_states")
            calls.setdefault(module, (x, lambda x: _first(module(x, *args[1:], **others))))

        for module in (*tables, *blocks, norm, head):
            module.register_forward_pre_hook(note, with_kwargs=True)
        self.logits = self.compute_logits()
        self.inputs = [self._sequences, *(calls[module][0] for module in (*blocks, norm, head))]
        self._replays: List[Callable[[Tensor], Any]] = [
            lambda _: sum(replay(ids) for ids, replay in map(calls.__getitem__, tables)),
            *(calls[module][1] for module in (*blocks, norm)),
            lambda x: _losses(head(x), self._sequences),
        ]

    def _backward(self) -> None:
        losses = _losses(self.logits, self._sequences)
        self.loss = float(losses[:, :-1].mean())
        shares = nn.functional.pad(torch.ones_like(losses[:, :-1]), (0, 1)).flatten()
        self.output_gradients = {len(self.inputs) - 1: shares / shares.sum()}
        embedding = self._names[id(self._model.get_input_embeddings().weight)]
        of_embedding: Any = 0  # A tied head adds to it.
        squares = 0.0
        for index in reversed(range(len(self.inputs))):
            _, of_input, of_weights = self.compute_layer(index)
            if of_input is not None:
                self.output_gradients[index - 1] = of_input
            of_embedding = of_embedding + of_weights.pop(embedding, 0)
            squares += sum(float(of_weights.pop(name).square().sum()) for name in list(of_weights))
        self.gradient_norm = math.sqrt(squares + float(of_embedding.square().sum()))

    def _with_weights(
        self, module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor
    ) -> Tensor:
        """Reads a module's weights for one call. After it, only a gradient's graph keeps them."""
        placeholders = dict(module.named_parameters(recurse=False))
        for own, placeholder in placeholders.items():
            name = self._names[id(placeholder)]
            weight = self._read(name)
            setattr(module, own, nn.Parameter(weight.to(self._rounding or weight.dtype).float()))
            if torch.is_grad_enabled():
                self._leaves[name] = getattr(module, own)
        if self._rounding and x.is_floating_point():
            noise = torch.rand(x.shape, generator=self._noise) - 0.5
            x = x + x * noise * torch.finfo(self._rounding).eps
        y = forward(x)
        for own, placeholder in placeholders.items():
            setattr(module, own, placeholder)
        return y


def _without_weights(hf_config: Mapping[str, Any]) -> Any:
    """Its parameters are on `meta`. Its buffers, such as tables of angles, are real."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    options = {k: v for k, v in hf_config.items() if k not in ("auto_map", "dtype", "torch_dtype")}
    try:
        with nn.modules.module.register_module_parameter_registration_hook(on_meta):
            return AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**options), attn_implementation="eager"
            ).eval()
    except Exception as error:  # Its checks of a config share no base class across versions.
        raise InputError(
            "Transformers cannot build the model in this config.json, so there is nothing to "
            f"compare with: {' '.join(str(error).split())}"
        ) from error


def _losses(logits: Tensor, sequences: Tensor) -> Tensor:
    """Each token's loss in predicting the next, and 0 for the last."""
    labels = nn.functional.pad(sequences[:, 1:], (0, 1), value=-100)
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
