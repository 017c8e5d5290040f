"""Our model beside the reference: layer by layer, and through the programs that hold it whole."""

from typing import Callable, Iterator, List, Optional

import numpy as np
import popxl
import torch
from torch import Tensor

from modelling import ModelConfig
from modelling.stages import stages_of
from podtune.device import Device
from podtune.files.weights import Reader, Weights
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram
from podtune.verification.checks import (
    TOLERANCES,
    Check,
    difference,
    logit_difference,
    scalar_difference,
    token_difference,
    tolerance,
)
from podtune.verification.reference import Reference
from podtune.verification.sample import Sample
from podtune.verification.stage import StageProgram

_DECODED_TOKENS = 8


class Comparison:
    """Each method adds to `checks`. The layers come first."""

    def __init__(
        self, config: ModelConfig, device: Device, sample: Sample, reference: Reference
    ) -> None:
        self._config, self._device, self._sample = config, device, sample
        self._reference, self._least = reference, TOLERANCES[device.precision]
        with reference.disturbed(device.precision):
            self._disturbed_logits = reference.compute_logits()
        self.checks: List[Check] = []

    def layers(self, read: Reader) -> None:
        """Each runs twice.

        On the reference's input and gradient, a fault shows in that layer alone. On our own last
        output, errors add up to those of the whole model's logits and loss.
        """
        reference, sample = self._reference, self._sample
        spec = popxl.TensorSpec(sample.packed.tokens.shape, popxl.int32)
        carried, index = reference.inputs[0], 0
        for stage in stages_of(self._config):
            with StageProgram(stage, self._config, self._device, spec, sample) as program:
                for repeat, name in enumerate(stage.names):
                    program.load(repeat, read)
                    self.checks += self._layer_alone(name, program, index)
                    outcome = program.run(carried, reference.output_gradients[index])
                    carried, index = outcome.output[0], index + 1
            spec = program.output_spec
            del program  # Its weights go before the next ones come.
        assert outcome.logits is not None
        self._check_logits("model", outcome.logits, sample.scored)
        self._check_loss("model", float(carried.sum()) / int((sample.packed.labels >= 0).sum()))

    def generation(self, weights: Weights) -> None:
        """Each sequence's start is a prompt. Its end is decoded in a batch, and last alone."""
        sequences, length = self._sample.sequences.tolist(), self._sample.sequences.shape[1]
        start = max(1, length - _DECODED_TOKENS)
        with GenerationProgram(self._config, self._device, slots=len(sequences)) as program:
            weights.load_into(program)
            logits = [[program.prefill(slot, ids[:start])] for slot, ids in enumerate(sequences)]
            for place in range(start, length):
                tokens = [(slot, ids[place]) for slot, ids in enumerate(sequences)]
                for batch in [tokens] if place < length - 1 else [[each] for each in tokens]:
                    for slot, row in program.decode(dict(batch)).items():
                        logits[slot].append(row)
        places = self._sample.scored[:, start - length - 1 :]
        self._check_logits("generate", torch.tensor(np.array(logits))[None], places)

    def training(self, weights: Weights) -> None:
        batch = self._sample.packed
        config, device, length = self._config, self._device, batch.tokens.size
        with TrainingProgram(
            config, device, AdamW(), micro_batch_size=1, sequence_length=length, seed=0
        ) as program:
            weights.load_into(program)
            step = program.step(batch, 1, 0.0)
        self._check_loss("finetune", step.loss)
        found = scalar_difference(step.grad_norm, self._reference.gradient_norm)
        # It is made of the layers' gradients, and so may differ as much as they.
        limit = max(check.tolerance for check in self.checks if "gradient" in check.quantity)
        self.checks.append(Check("finetune", "gradient norm", found, limit))

    def _layer_alone(self, name: str, program: StageProgram, index: int) -> Iterator[Check]:
        reference, least = self._reference, self._least
        ours = program.run(reference.inputs[index], reference.output_gradients[index])
        exact = reference.compute_layer(index)
        with reference.disturbed(self._device.precision):
            moved = reference.compute_layer(index)

        measure = token_difference if ours.logits is None else difference
        outputs = (ours.output, exact.output, moved.output)
        yield _check(name, "output", measure, least.output, *outputs)
        if ours.input_gradient is not None:
            gradients = (ours.input_gradient, exact.input_gradient, moved.input_gradient)
            yield _check(name, "input gradient", difference, least.gradient, *gradients)
        of_weights = []
        for key, copies in program.weight_gradients():
            gradients = (copies, exact.weight_gradients[key], moved.weight_gradients[key])
            check = _check(name, "weight gradients", difference, least.gradient, *gradients)
            of_weights.append(check._replace(tensor=key))
        # A disturbance may happen to spare one tensor, so the most sensitive sets the limit.
        limit = max(check.tolerance for check in of_weights)
        yield max(of_weights, key=lambda check: check.difference)._replace(tolerance=limit)

    def _check_logits(self, part: str, copies: Tensor, places: np.ndarray) -> None:
        exact, moved = (
            logits.flatten(0, 1)[places.flatten()]
            for logits in (self._reference.logits, self._disturbed_logits)
        )
        copies = copies.reshape(-1, *exact.shape)
        least = self._least.output
        self.checks.append(_check(part, "logits", logit_difference, least, copies, exact, moved))

    def _check_loss(self, part: str, loss: float) -> None:
        found = scalar_difference(loss, self._reference.loss)
        self.checks.append(Check(part, "loss", found, self._least.loss))


def _check(
    part: str,
    quantity: str,
    measure: Callable[[Tensor, Tensor], float],
    least: float,
    copies: Tensor,
    exact: Optional[Tensor],
    moved: Optional[Tensor],
) -> Check:
    """`copies` has what each replica found, and the worst counts."""
    assert exact is not None and moved is not None
    worst = max(measure(ours, exact) for ours in copies)
    return Check(part, quantity, worst, tolerance(least, measure(moved, exact)))
