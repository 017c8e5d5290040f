"""Training and decoding at GPT-J 6B's shape, beside Transformers, with random weights.

The two sides take turns, so that the device holds one model at a time.
"""

import gc
import inspect
import statistics
import time
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
import transformers

from podtune.data.batches import Batch
from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram

_State = Dict[str, torch.Tensor]
_RATE = 1e-5
_USABLE = 0.8  # of the device's memory
# Transformers' bytes for a block in training, at the full size: weights, gradients, moments and
# autocast's copies, and then activations. The same for the embeddings and head, with their logits.
_TRAINED_BLOCK, _TRAINED_ENDS = 6.5e9, 10.5e9
_CACHE = 2e9  # bytes, for sixteen sequences
_QUANTISED_BLOCKS = 4  # The host quantises the weights, which takes too long for all 28.
_WARM_UP = 4  # decoding steps. A CUDA graph is replayed from the fourth on.


class Result(NamedTuple):
    title: str
    tokens: int  # in a step
    work: float  # of a step, in `unit` times a second
    unit: str
    seconds: float  # of our step
    peer_seconds: Optional[float]
    difference: Optional[float]  # relative, of the first loss or logits


@dataclass(frozen=True)
class Bench:
    device: Device
    memory: float  # the device's bytes
    hf_config: Dict[str, Any]
    length: int = 2048
    micro_batches: int = 8  # of two rows, in a training step
    prompt: int = 128
    new_tokens: int = 64

    @classmethod
    def of(cls, device: Device, memory: float, tiny: bool) -> "Bench":
        if not tiny:
            return cls(device, memory, {})  # Transformers' defaults are GPT-J 6B's.
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "rotary_dim": 8, "vocab_size": 320}
        return cls(device, memory, {**sizes, "bos_token_id": 0, "eos_token_id": 0}, 16, 2, 4, 2)

    def rows(self) -> Dict[str, Callable[[], Iterator[Result]]]:
        return {"decoding": self._decoding, "training": self._training, "int4": self._quantised}

    def _config(self, most_blocks: float) -> Any:
        config = transformers.GPTJConfig(**self.hf_config)
        config.n_layer = int(min(config.n_layer, most_blocks))
        if config.n_layer < 1:
            raise MemoryError("not one block would fit on the device")
        return config

    def _model(self, config: Any, precision: str) -> Tuple[Any, _State]:
        """Return Transformers' model on the device, and a copy of its weights on the host."""
        _free_memory()
        torch.manual_seed(0)
        with torch.device(self.device.name):
            dtype = getattr(torch, precision)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return model, {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}

    def _seconds(self, step: Callable[[], Any], count: int) -> float:
        def once() -> float:
            start = time.perf_counter()
            step()
            if self.device.name == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter() - start

        return statistics.median(once() for _ in range(count))

    def _training(self) -> Iterator[Result]:
        config = self._config((_USABLE * self.memory - _TRAINED_ENDS) / _TRAINED_BLOCK)
        shape = 2 * self.micro_batches, self.length
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape)
        model, state = self._model(config, "float32")
        step = self._peer_trainer(model, torch.tensor(tokens, device=model.device))
        peer_loss, peer_seconds = step(), self._seconds(step, 3)
        del model, step
        _free_memory()

        labels = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        batch = Batch(tokens, labels, np.indices(shape)[1], np.ones_like(tokens))
        ours = self.device.model_config(config.to_dict(), 1)
        sizes = {"micro_batch_size": 2, "sequence_length": self.length}
        with TrainingProgram(ours, self.device, AdamW(), seed=0, **sizes) as program:
            program.load(state.__getitem__)
            loss = program.step(batch, 1, _RATE).loss
            seconds = self._seconds(lambda: program.step(batch, 1, _RATE), 3)
        attention = config.n_layer * config.n_embd * self.length  # Two products, each half masked.
        operations = 6 * tokens.size * (sum(_multiplied(config)) + attention)
        title = f"Train {config.n_layer} blocks, {shape[0]} x {shape[1]}"
        difference = abs(loss / peer_loss - 1)
        yield Result(title, tokens.size, operations, "FLOP/s", seconds, peer_seconds, difference)

    def _peer_trainer(self, model: Any, tokens: torch.Tensor) -> Callable[[], float]:
        optimiser = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
        dtype = getattr(torch, self.device.precision)

        def step() -> float:
            losses = []
            for rows in tokens.split(2):
                with torch.autocast(self.device.name, dtype, enabled=dtype is not torch.float32):
                    loss = model(rows, labels=rows, use_cache=False).loss / self.micro_batches
                loss.backward()
                losses.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            return float(sum(losses))

        return step

    def _decoding(self) -> Iterator[Result]:
        blocks, head = _multiplied(whole := self._config(np.inf))
        room = (_USABLE * self.memory - _CACHE) / self._float_bytes - 2 * head
        config = self._config(room / blocks * whole.n_layer)
        model, state = self._model(config, self.device.precision)
        peer = {count: self._peer_decoder(model.eval(), count) for count in (1, 16)}
        del model
        _free_memory()
        with self._generator(config, state, "none") as program:
            for count, (expected, peer_seconds) in peer.items():
                logits, seconds = self._decoder(program, count)
                difference = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
                read = sum(_multiplied(config)) * self._float_bytes + self._cached(config, count)
                title = f"Decode {config.n_layer} blocks, batch {count}"
                yield Result(title, count, read, "B/s", seconds, peer_seconds, difference)

    def _quantised(self) -> Iterator[Result]:
        config = self._config(_QUANTISED_BLOCKS)
        with self._generator(config, self._model(config, self.device.precision)[1], "int4") as ours:
            _, seconds = self._decoder(ours, 1)
        read = np.dot(_multiplied(config), (4.5, 8.5)) / 8 + self._cached(config, 1)
        title = f"Decode {config.n_layer} blocks, int4, batch 1"
        yield Result(title, 1, read, "B/s", seconds, None, None)

    @property
    def _float_bytes(self) -> int:
        return getattr(torch, self.device.precision).itemsize

    def _cached(self, config: Any, count: int) -> float:
        """Return the bytes of keys and values that the middle step reads."""
        places = count * (self.prompt + _WARM_UP + self.new_tokens / 2)
        return 2 * places * config.n_layer * config.n_embd * self._float_bytes

    def _prompts(self, count: int) -> List[List[int]]:
        return np.random.default_rng(0).integers(256, size=(count, self.prompt)).tolist()

    def _generator(self, config: Any, state: _State, quantize: str) -> GenerationProgram:
        ours = self.device.model_config(config.to_dict(), 1, quantize=quantize)
        capacity = self.prompt + _WARM_UP + self.new_tokens + 1
        program = GenerationProgram(ours, self.device, slots=16, capacity=capacity)
        program.load(state.__getitem__)
        return program

    def _decoder(self, program: GenerationProgram, count: int) -> Tuple[np.ndarray, float]:
        slots = Slots(program)

        def extend(tokens: List[List[int]]) -> np.ndarray:
            return np.stack(list(slots.extend(dict(enumerate(tokens))).values()))

        for slot, prompt in enumerate(self._prompts(count)):
            slots.prefill(slot, prompt)
        return self._decode(extend, count)

    @torch.no_grad()
    def _peer_decoder(self, model: Any, count: int) -> Tuple[np.ndarray, float]:
        cache = model(torch.tensor(self._prompts(count), device=model.device)).past_key_values
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        name = "cache" if is_renamed else "past_key_values"

        def extend(tokens: List[List[int]]) -> np.ndarray:
            output = model(torch.tensor(tokens, device=model.device), **{name: cache})
            return output.logits[:, -1].float().cpu().numpy()

        return self._decode(extend, count)

    def _decode(self, extend: Callable[..., np.ndarray], count: int) -> Tuple[np.ndarray, float]:
        """Return the logits after some fixed tokens, and the time of a greedy step."""
        found = [extend([[token]] * count) for token in range(_WARM_UP)][-1:]

        def step() -> None:
            found[1:] = [extend(found[-1].argmax(1)[:, None].tolist())]

        return found[0], self._seconds(step, self.new_tokens)


def _multiplied(config: Any) -> Tuple[int, int]:
    """Return the number of weights in the blocks' products, and in the head's."""
    return 12 * config.n_layer * config.n_embd**2, config.vocab_size * config.n_embd


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
