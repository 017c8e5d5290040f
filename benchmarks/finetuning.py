"""One AdamW step with clipping, on full rows in which every token is supervised."""

import sys
from contextlib import ExitStack
from functools import partial
from subprocess import Popen
from typing import Callable, Dict, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from . import limits, lora
from .harness import Measurement
from .models import Shape
from .peers import transformers
from .rows import (
    COMPILED,
    EAGER,
    GPT_NEO,
    OURS,
    OURS_SPLIT,
    SMOLLM2,
    SPLIT_TARGET,
    Agreement,
    Row,
    Setup,
    Target,
    Unavailable,
    close_losses,
    ready,
)

_WIDE_VOCABULARY = 512  # A full one would double the model, and two would not fit in 24 GiB.
_CROWDED = f"{OURS}, on busy cores"
_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


class Step(NamedTuple):
    model: str
    device: str
    precision: str
    tokens: np.ndarray
    learning_rate: float = 5e-5


def ours(step: Step, tp: int) -> Callable[[], float]:
    from podtune.data.batches import Batch
    from podtune.device import choose_device
    from podtune.model_files.source import open_model
    from podtune.programs.training import AdamW, TrainingProgram

    tokens, (rows, length) = step.tokens, step.tokens.shape
    device, source = choose_device(step.device, step.precision), open_model(step.model)
    config = device.model_config(source.hf_config, tp, dropout=0.0)
    program = TrainingProgram(
        config, device, AdamW(), micro_batch_size=rows, sequence_length=length, seed=0
    ).__enter__()
    source.weights(config).load_into(program)
    labels = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    batch = Batch(tokens, labels, np.tile(np.arange(length), (rows, 1)), np.ones_like(tokens))
    return lambda: program.step(batch, 1, step.learning_rate).loss


def ours_crowded(step: Step, others: int) -> Callable[[], float]:
    """So many processes spin while each step runs."""
    update = ours(step, 1)

    def crowded() -> float:
        with ExitStack() as stack:
            for _ in range(others):
                process = stack.enter_context(Popen([sys.executable, "-Sc", "while True: pass"]))
                stack.callback(process.kill)
            return update()

    return crowded


def small(setup: Setup, precision: str) -> Row:
    batch = setup.batch if precision == "float32" else setup.bfloat16_batch
    targets = [
        Target(EAGER, 1.8 if setup.has_bfloat16 else 1.6, memory=0.85),
        Target(COMPILED, 1.3),
    ]
    targets += [SPLIT_TARGET] * (precision == setup.fastest_precision)
    row = _row(setup, "GPT-Neo 125M", setup.pretrained(GPT_NEO), precision, batch, targets)
    is_slow = precision == "bfloat16" and not setup.has_bfloat16
    return row._replace(title=f"{row.title} (emulated)", rounds=1) if is_slow else row


def busy(setup: Setup) -> Row:
    model, targets = setup.pretrained(GPT_NEO), [Target(OURS, 0.45, program=_CROWDED)]
    return _row(setup, "GPT-Neo 125M", model, setup.fastest_precision, setup.batch, targets)


def llama(setup: Setup, precision: str) -> Row:
    batch = setup.batch if precision == "float32" else setup.bfloat16_batch
    model = setup.pretrained(SMOLLM2)
    return _row(setup, "SmolLM2-135M", model, precision, batch, [Target(EAGER, 1.4)])


def wide(setup: Setup) -> Row:
    name, model = f"2 wide blocks, {_WIDE_VOCABULARY} words", setup.wide(2, _WIDE_VOCABULARY)
    return _row(setup, name, model, setup.fastest_precision, setup.wide_batch, [Target(EAGER, 1.3)])


def adapter(setup: Setup) -> Row:
    if setup.device != "cpu":
        raise Unavailable("it runs on a CPU only")
    precision, (rows, length) = setup.fastest_precision, setup.batch
    work = lora.Work(setup.pretrained(GPT_NEO), precision, 8, lora.full_rows(rows, length))
    entries = {
        "PEFT": ready(partial(lora.peft, work), needs=["peft"]),
        OURS: ready(partial(lora.ours, work, 1)),
    }

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        """Each side draws its own adapter, so only the first loss is the same."""
        losses = {name: [own.first_result] for name, own in found.items()}
        return close_losses(losses, _TOLERANCES[precision])

    title = f"LoRA on GPT-Neo 125M, {rows} x {length}, {precision}"
    return Row(title, entries, [Target("PEFT", 1.4)], check, rounds=3, tokens=rows * length)


def quantized_adapter(setup: Setup) -> Row:
    if setup.device != "cpu":
        raise Unavailable("it runs on a CPU only")
    precision, (rows, length) = setup.fastest_precision, setup.batch
    work = lora.Work(setup.pretrained(SMOLLM2), precision, 8, lora.full_rows(rows, length, 49000))
    kinds = {OURS: "none", f"{OURS}, int8": "int8", f"{OURS}, int4": "int4"}

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        """Rounding changes the model, and so its loss a little."""
        return close_losses({name: [own.first_result] for name, own in found.items()}, 0.05)

    return Row(
        f"QLoRA on SmolLM2-135M, {rows} x {length}, {precision}",
        {name: ready(partial(lora.ours, work, 1, bits)) for name, bits in kinds.items()},
        [Target(OURS, 0.7, program=name) for name in kinds if name != OURS],
        check,
        rounds=3,
        tokens=rows * length,
    )


def _row(
    setup: Setup,
    name: str,
    model: str,
    precision: str,
    batch: Tuple[int, int],
    targets: Sequence[Target],
) -> Row:
    """The contenders are those that the targets name."""
    shape, (rows, length) = Shape.of(model), batch
    tokens = np.random.default_rng(0).integers(shape.vocabulary, size=batch)
    step = Step(model, setup.device, precision, tokens)
    attention = shape.layers * shape.width * length  # Two products, each half masked.
    operations = 6 * tokens.size * (shape.block_weights + shape.head_weights + attention)
    contenders = {
        EAGER: partial(transformers.trainer, step, compiled=False),
        COMPILED: partial(transformers.trainer, step, compiled=True),
        OURS: partial(ours, step, 1),
        OURS_SPLIT: partial(ours, step, 2),
        _CROWDED: partial(ours_crowded, step, setup.threads),
    }
    named = {name for target in targets for name in (target.program, target.against)}

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        losses = {name: [own.first_result, own.last_result] for name, own in found.items()}
        return close_losses(losses, _TOLERANCES[precision])

    return Row(
        f"Fine-tune {name}, {rows} x {length}, {precision}",
        {name: ready(each, operations) for name, each in contenders.items() if name in named},
        targets,
        check,
        rounds=3,
        tokens=tokens.size,
        limit=partial(limits.matmul, setup.device, precision, setup.tiny),
    )
