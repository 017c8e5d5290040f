"""Compare our model with the reference: layer by layer, and through the whole programs."""

import math
from typing import Callable, Dict, Iterator, List, Optional

import numpy as np
import popxl
import torch
from torch import Tensor

from modelling import GPTJDecoderBlockTP, checkpoint_shapes
from modelling.stages import Stage, stages_of
from podtune.console import stderr
from podtune.data.batches import Batch
from podtune.generation.slots import Slots
from podtune.job import Job
from podtune.model_files.weights import Reader
from podtune.planning.choose import shortages
from podtune.planning.needs import amount
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram
from podtune.verification.checks import (
    TOLERANCES,
    Check,
    Tolerances,
    difference,
    logit_difference,
    relu_allowance,
    scalar_difference,
    token_difference,
    tolerance,
    worst,
)
from podtune.verification.reference import Reference
from podtune.verification.report import Report
from podtune.verification.sample import Sample
from podtune.verification.stage import StageProgram, joined

_DECODED_TOKENS = 8
_READS_OF_EACH_WEIGHT = 6  # Five by the reference, and one by us.


def compare(job: Job, sample: Sample) -> Report:
    """Run every comparison that fits. Each process has its own reference, and the same report."""
    cluster, config, weights = job.cluster, job.config, job.weights
    too_large = cluster.on_first(lambda: _programs_too_large(job, sample))
    notes = cluster.on_first(lambda: _note_on_reference(job)) + list(too_large.values())
    for note in notes:
        stderr.print(note)
    with job.device.kernels_used() as used:
        with weights.reading("Comparing layers", passes=_READS_OF_EACH_WEIGHT) as read:
            sequences = torch.from_numpy(sample.sequences)
            sources = None if sample.sources is None else torch.from_numpy(sample.sources)
            hf_config, head = job.source.hf_config, config.family.head
            reference = Reference(hf_config, head, read, sequences, sources, config.tied_head)
            comparison = _Comparison(job, sample, reference)
            comparison.layers(read)
        if "generate" not in too_large:
            comparison.generation()
        if "finetune" not in too_large:
            comparison.training()
    checks = [worst(Check(*c) for c in each) for each in zip(*cluster.gather(comparison.checks))]
    kernels: Dict[str, List[str]] = {}
    for kernel, op in sorted({tuple(use) for own in cluster.gather(list(used)) for use in own}):
        kernels.setdefault(kernel, []).append(op)
    execution = config.execution
    layout = (execution.tensor_parallel, execution.data_parallel, cluster.count)
    device = (job.device.name, job.device.precision)
    return Report(job.source.name, *device, *layout, sequences.shape[1], checks, notes, kernels)


def _note_on_reference(job: Job) -> List[str]:
    whole = 2 * 4 * sum(map(math.prod, checkpoint_shapes(job.config).values()))
    free = job.machine().free.host
    if free is None or whole <= free:
        return []
    return [
        f"Transformers would need {amount(whole)} for all the weights and gradients in float32, "
        f"and {amount(free)} is available. Both sides hold one layer at a time, "
        "read afresh from the model's files, so every layer is still compared."
    ]


def _programs_too_large(job: Job, sample: Sample) -> Dict[str, str]:
    """Return a note for each command whose program, which holds the whole model, would not fit."""
    (count, length), dp = sample.sequences.shape, job.config.execution.data_parallel
    fixed = {"offload": job.device.offload, "recompute": False}
    notes = {}
    for command, rows, tokens in (("generate", count, length), ("finetune", dp, count * length)):
        workload = job.workload(command, batch_size=rows, sequence_length=tokens, **fixed)
        lacking = shortages(workload, job.machine())
        if lacking:
            notes[command] = f"The program of `podtune {command}` is not checked. {lacking[0]}"
    return notes


class _Comparison:
    """Each method adds to `checks`. `layers` must come first."""

    def __init__(self, job: Job, sample: Sample, reference: Reference) -> None:
        self._job, self._config, self._device, self._sample = job, job.config, job.device, sample
        self._reference, self._least = reference, TOLERANCES[job.device.precision]
        with reference.disturbed(job.device.precision):
            self._disturbed_logits = reference.compute_logits()
        self.checks: List[Check] = []

    def layers(self, read: Reader) -> None:
        """Check each layer twice.

        On the reference's input and gradient, a fault shows in that layer alone. On our own last
        output, errors add up to those of the whole model's logits and loss.
        """
        reference, sample = self._reference, self._sample
        ids = popxl.TensorSpec(sample.packed.tokens.shape, popxl.int32)
        carried, spec, index = reference.inputs[0], ids, 0
        for stage in stages_of(self._config):
            if stage.embeds:
                memory, carried, spec = carried, reference.inputs[index], ids
            with StageProgram(stage, self._config, self._device, spec, sample) as program:
                for repeat, name in enumerate(stage.names):
                    program.load(repeat, read)
                    outcome = program.run(carried, reference.output_gradients[index], memory)
                    self.checks += self._layer_alone(name, program, index, self._least_for(stage))
                    carried, index = outcome.output[0], index + 1
            spec = program.output_spec
            del program  # Its weights go before the next ones come.
        assert outcome.logits is not None
        self._check_logits("model", outcome.logits, sample.scored)
        self._check_loss("model", float(carried.sum()) / int((sample.packed.labels >= 0).sum()))

    def generation(self) -> None:
        """Prefill each sequence's start, decode its end in a batch, and its last token alone.

        With an encoder, the prompt is the source, and it is the sequence's start that is decoded.
        """
        sample = self._sample
        sequences, (count, length) = sample.sequences.tolist(), sample.sequences.shape
        start = max(1, length - _DECODED_TOKENS)
        prompts = sample.sequences[:, :start]
        if sample.sources is not None:
            prompts, start, length = sample.sources, 1, min(length, 1 + _DECODED_TOKENS)
        config, device = self._config, self._device
        sizes = {"slots": count, "capacity": max(length, prompts.shape[1]), "beams": count}
        with self._job.load(lambda: GenerationProgram(config, device, **sizes)) as program:
            slots = Slots(program)
            logits = [[slots.prefill(slot, ids)] for slot, ids in enumerate(prompts.tolist())]
            for place in range(start, length):
                tokens = [(slot, ids[place]) for slot, ids in enumerate(sequences)]
                for batch in [tokens] if place < length - 1 else [[each] for each in tokens]:
                    for slot, row in slots.extend(dict(batch)).items():
                        logits[slot].append(row)
        places = sample.places[:, start - 1 : length]
        self._check_logits("generate", torch.tensor(np.array(logits))[None], places)

    def training(self) -> None:
        """Take one step. Every copy of the model gets the same row, so their mean is exact."""
        row = self._sample.packed
        config, device, length = self._config, self._device, row.tokens.size
        copies = config.execution.data_parallel
        batch = Batch(*(part.repeat(copies, axis=0) for part in row if part is not None))
        with TrainingProgram(
            config, device, AdamW(), micro_batch_size=1, sequence_length=length, seed=0
        ) as program:
            with self._job.weights.reading("Loading weights") as read:
                program.load(read, kind="frozen")
                program.load(read)
            step = program.step(batch, 1, 0.0)
        self._check_loss("finetune", step.loss)
        found = scalar_difference(step.grad_norm, self._reference.gradient_norm)
        # It is made of the layers' gradients, and so may differ as much as they.
        limit = max(check.tolerance for check in self.checks if "gradient" in check.quantity)
        self.checks.append(Check("finetune", "gradient norm", found, limit))

    def _least_for(self, stage: Stage) -> Tolerances:
        config, least = stage.layer.config, self._least
        if config.activation != "relu" or not isinstance(stage.layer, GPTJDecoderBlockTP):
            return least
        activations = self._sample.sequences.size * config.ff_size
        allowance = relu_allowance(activations, self._device.precision)
        return least._replace(gradient=max(least.gradient, allowance))

    def _layer_alone(
        self, name: str, program: StageProgram, index: int, least: Tolerances
    ) -> Iterator[Check]:
        reference = self._reference
        ours = program.run(
            reference.inputs[index], reference.output_gradients[index], reference.memory
        )
        exact = reference.compute_layer(index)
        with reference.disturbed(self._device.precision):
            moved = reference.compute_layer(index)

        measure = token_difference if ours.logits is None else difference
        outputs = (ours.output, exact.output, moved.output)
        yield _check(name, "output", measure, least.output, *outputs)
        of_inputs = []
        for field, which in (("input_gradient", None), ("memory_gradient", "the encoder's output")):
            if getattr(ours, field) is not None:
                gradients = tuple(getattr(result, field) for result in (ours, exact, moved))
                check = _check(name, "input gradient", difference, least.gradient, *gradients)
                of_inputs.append(check._replace(tensor=which))
        if of_inputs:
            yield worst(of_inputs)
        of_weights = []
        for keys, copies in program.weight_gradients():
            gradients = (copies, *(joined(each.weight_gradients, keys) for each in (exact, moved)))
            check = _check(name, "weight gradients", difference, least.gradient, *gradients)
            of_weights.append(check._replace(tensor=", ".join(keys)))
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
    """Compare each replica's result in `copies` with the reference, and keep the worst."""
    assert exact is not None and moved is not None
    found = max(measure(ours, exact) for ours in copies)
    return Check(part, quantity, found, tolerance(least, measure(moved, exact)))
