"""Transformers' own model in float32, with only one layer's weights in memory at a time.

Its modules take the file's tensors by their own names, so none of our mappings is involved.
"""

import functools
import math
from collections import Counter
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

from podtune.errors import InputError
from podtune.model_files.weights import LM_HEAD, Reader

_HEAD_BIAS = "final_logits_bias"  # BART keeps it as a buffer, outside its head.
_T5_BIAS = "relative_attention_bias"


class Result(NamedTuple):
    """Activations are (tokens, hidden). The first layer takes ids, and the last gives losses."""

    output: Tensor
    input_gradient: Optional[Tensor]
    weight_gradients: Dict[str, Tensor]  # by their names in the file
    memory_gradient: Optional[Tensor]  # A decoder's block also takes the encoder's output.


class _Call(NamedTuple):
    """How the whole model called one of its modules."""

    module: nn.Module
    args: Tuple[Any, ...]
    kwargs: Dict[str, Any]

    @property
    def x(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def again(self, replacements: Mapping[int, Optional[Tensor]]) -> Tensor:
        """`replacements` go by the `id` of the argument that they replace."""
        args = (replacements.get(id(value), value) for value in self.args)
        kwargs = {key: replacements.get(id(value), value) for key, value in self.kwargs.items()}
        output = self.module(*args, **kwargs)
        return output[0] if isinstance(output, tuple) else output


class _ReachedError(Exception):
    """Ends a stack's `forward` at its first block, and carries that block's input."""


class Reference:
    """One pass forwards and backwards.

    Its layers are the embeddings, blocks and any final norm of each stack, and then the head.
    """

    def __init__(
        self,
        hf_config: Mapping[str, Any],
        head: str,
        read: Reader,
        sequences: Tensor,
        sources: Optional[Tensor] = None,
        is_tied: bool = False,
    ) -> None:
        """`head` is the file's name for the head's weight. `sources` are for an encoder.

        `is_tied` says whether the files hold just one table, which a T5's config does not.
        """
        self._model = _without_weights(hf_config, has_encoder=sources is not None)
        self._is_t5 = hf_config.get("model_type") == "t5"
        if self._is_t5:
            table = self._model.get_input_embeddings().weight
            self._model.lm_head.weight = table if is_tied else nn.Parameter(table.detach())
        self._read, self._sequences, self._sources = read, sequences, sources
        if hasattr(self._model, _HEAD_BIAS):
            setattr(self._model, _HEAD_BIAS, read(_HEAD_BIAS).float())
        self._names = {
            id(parameter): head if name == LM_HEAD else name
            for name, parameter in self._model.named_parameters()
        }
        self._leaves: Dict[str, nn.Parameter] = {}
        self._rounding: Optional[torch.dtype] = None
        self._noise = torch.Generator().manual_seed(0)
        for module in self._model.modules():
            if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
                module.forward = functools.partial(self._with_weights, module, module.forward)
        self._forward()
        self._backward()

    def compute_logits(self) -> Tensor:
        """(sequences, length, vocabulary), from the whole model's own `forward`."""
        inputs = {"input_ids": self._sequences}
        if self._sources is not None:
            inputs = {"input_ids": self._sources, "decoder_input_ids": self._sequences}
        with torch.no_grad():
            return self._model(**inputs, use_cache=False).logits

    def compute_layer(self, index: int) -> Result:
        """Recompute one layer from its recorded input and gradient."""
        x = self.inputs[index].detach().requires_grad_(self.inputs[index].is_floating_point())
        memory = None if self.memory is None else self.memory.detach().requires_grad_()
        with torch.enable_grad():
            replacements = {id(self.inputs[index]): x, id(self.memory): memory}
            output = self._replays[index](replacements).flatten(0, 1)
        output.backward(self.output_gradients[index])
        leaves, self._leaves = self._leaves, {}
        of_weights = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return Result(output.detach(), _gradient(x), of_weights, _gradient(memory))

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
        model, calls = self._model, {}
        stacks = {model.base_model: self._sequences}
        if self._sources is not None:
            stacks = {model.get_encoder(): self._sources, model.get_decoder(): self._sequences}

        def note(module: nn.Module, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
            calls[module] = _Call(module, args, dict(kwargs))

        hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in model.modules()]
        self.logits = self.compute_logits()
        for hook in hooks:
            hook.remove()
        self.memory: Optional[Tensor] = calls[list(stacks)[-1]].kwargs.get("encoder_hidden_states")
        self.inputs: List[Tensor] = []
        self._replays: List[Callable[[Any], Tensor]] = []
        for stack, ids in stacks.items():
            blocks: Any = next(part for part in stack.children() if isinstance(part, nn.ModuleList))
            later = list(calls)[list(calls).index(blocks[-1]) :]
            norms = [m for m in stack.children() if "Norm" in type(m).__name__ and m in later]
            self.inputs += [ids, *(calls[layer].x for layer in (*blocks, *norms))]
            self._replays.append(functools.partial(_embed, calls[stack], blocks[0]))
            again = [calls[layer].again for layer in (*blocks, *norms)]
            for index in range(1, len(blocks)) if self._is_t5 else ():
                given = calls[blocks[index].layer[0]].kwargs["position_bias"]
                again[index] = functools.partial(_with_bias, again[index], given, blocks[0])
            self._replays += again
        head, bias = calls[model.get_output_embeddings()], getattr(model, _HEAD_BIAS, 0)
        config = model.config
        scales = self._is_t5 and getattr(
            config, "scale_decoder_outputs", config.tie_word_embeddings
        )
        factor = config.d_model**-0.5 if scales else 1  # Our head applies it, and theirs gets it.
        self.inputs.append(x := head.x / factor)
        self._replays.append(
            lambda given: _losses(head.module(given[id(x)] * factor) + bias, self._sequences)
        )

    def _backward(self) -> None:
        losses = _losses(self.logits, self._sequences)
        self.loss = float(losses[:, :-1].mean())
        shares = nn.functional.pad(torch.ones_like(losses[:, :-1]), (0, 1)).flatten()
        self.output_gradients = {len(self.inputs) - 1: shares / shares.sum()}
        uses = Counter(id(p) for _, p in self._model.named_parameters(remove_duplicate=False))
        shared: Dict[str, Any] = {self._names[key]: 0 for key in uses if uses[key] > 1}
        shared.update({name: 0 for name in self._names.values() if _T5_BIAS in name})
        of_memory: Any = 0
        squares = 0.0
        for index in reversed(range(len(self.inputs))):
            _, of_input, of_weights, more = self.compute_layer(index)
            of_memory = of_memory if more is None else of_memory + more
            # Only an encoder comes before a layer that takes ids.
            self.output_gradients[index - 1] = of_memory if of_input is None else of_input
            shared = {name: total + of_weights.pop(name, 0) for name, total in shared.items()}
            squares += sum(float(of_weights.pop(name).square().sum()) for name in list(of_weights))
        squares += sum(float(torch.as_tensor(total).square().sum()) for total in shared.values())
        self.gradient_norm = math.sqrt(squares)

    def _with_weights(
        self,
        module: nn.Module,
        forward: Callable[..., Tensor],
        x: Tensor,
        *args: Any,
        **kwargs: Any,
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
        y = forward(x, *args, **kwargs)
        for own, placeholder in placeholders.items():
            setattr(module, own, placeholder)
        return y


def _without_weights(hf_config: Mapping[str, Any], has_encoder: bool) -> Any:
    """Build the model with its parameters on `meta`, and its buffers, such as angles, real."""
    _require_compatible_torch()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_computed = "Sinusoidal" in type(module).__name__
        return parameter if parameter.is_meta or is_computed else nn.Parameter(parameter.to("meta"))

    options = {k: v for k, v in hf_config.items() if k not in ("auto_map", "dtype", "torch_dtype")}
    if options.get("model_type") == "mistral" and "layer_types" in options:
        options["model_type"] = "ministral"  # As `from_pretrained` has it.
    try:
        with nn.modules.module.register_module_parameter_registration_hook(on_meta):
            return (
                (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM)
                .from_config(AutoConfig.for_model(**options), attn_implementation="eager")
                .eval()
            )
    except Exception as error:  # Its checks of a config share no base class across versions.
        raise InputError(
            "Transformers cannot build the model in this config.json, so there is nothing to "
            f"compare with: {' '.join(str(error).split())}"
        ) from error


def _require_compatible_torch() -> None:
    """pip allows a PyTorch that is too old for Transformers, which then loads only tokenizers."""
    import transformers

    if not transformers.is_torch_available():
        raise InputError(
            f"Transformers {transformers.__version__} runs no model on PyTorch "
            f"{torch.__version__}, so there is nothing to compare with. Upgrade PyTorch, or "
            "`pip install 'transformers<5'`. The other commands work with this pair."
        )


def _losses(logits: Tensor, sequences: Tensor) -> Tensor:
    """Each token's loss in predicting the next, and 0 for the last."""
    labels = nn.functional.pad(sequences[:, 1:], (0, 1), value=-100)
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def _embed(stack: _Call, first_block: nn.Module, _: Any) -> Tensor:
    def stop(module: nn.Module, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
        raise _ReachedError(_Call(module, args, kwargs).x)

    try:
        with first_block.register_forward_pre_hook(stop, with_kwargs=True):
            return stack.again({})
    except _ReachedError as reached:
        return reached.args[0]


def _with_bias(
    again: Callable[[Any], Tensor], bias: Tensor, first_block: Any, replacements: Mapping[int, Any]
) -> Tensor:
    """Call a T5's later block, with a path from the bias that it is given to the first's table."""
    fresh = first_block.layer[0].SelfAttention.compute_bias(*bias.shape[-2:], bias.device)
    return again({**replacements, id(bias): bias + (fresh - fresh.detach())})


def _gradient(leaf: Optional[Tensor]) -> Optional[Tensor]:
    return None if leaf is None or leaf.grad is None else leaf.grad.flatten(0, 1)
