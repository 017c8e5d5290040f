"""Random batches, and a few steps on them by Transformers and by the training program."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.training import AdamW, TrainingProgram

LENGTH = 24
SETTINGS = AdamW(eps=1e-6, weight_decay=0.1, max_grad_norm=0.5)


def random_batch(seed, rows=3):
    """Packed rows with some padding, and the examples in them as (tokens, labels)."""
    random = np.random.default_rng(seed)
    batch = Batch(*np.zeros((4, rows, LENGTH), np.int32))
    batch.labels[:] = -1
    examples = []
    for row in range(rows):
        edges = [0, *sorted(random.choice(range(2, LENGTH + 1), 2, replace=False))]
        for segment, (start, end) in enumerate(zip(edges, edges[1:]), 1):
            tokens, labels = random.integers(257, size=(2, end - start))
            labels[: random.integers(end - start)] = -1
            batch.tokens[row, start:end], batch.labels[row, start:end] = tokens, labels
            batch.positions[row, start:end] = range(end - start)
            batch.segments[row, start:end] = segment
            examples.append((torch.tensor(tokens), torch.tensor(labels)))
    return batch, examples


def reference_steps(model, count):
    model = copy.deepcopy(model)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, SETTINGS.weight_decay), (False, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-2, eps=SETTINGS.eps)
    results = []
    for number in range(1, count + 1):
        _, examples = random_batch(number)
        logits = torch.cat([model(tokens[None]).logits[0] for tokens, _ in examples])
        loss = F.cross_entropy(
            logits, torch.cat([labels for _, labels in examples]), ignore_index=-1
        )
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
        optimiser.step()
        results.append((loss.item(), norm.item()))
    return np.array(results), dict(model.named_parameters())


def program_for(
    model, device="cpu", precision="float32", tp=2, dp=1, pieces=1, dropout=None, seed=0, **options
):
    device = Device(device, precision) if isinstance(device, str) else device
    config = device.model_config(model.config.to_dict(), tp, dropout, dp, pieces)
    options = {"micro_batch_size": 2, "sequence_length": LENGTH, **options}
    return TrainingProgram(config, device, SETTINGS, seed=seed, **options)


def train(model, count=3, **options):
    with program_for(model, **options) as program:
        program.load(model.state_dict().__getitem__)
        results = [program.step(random_batch(n)[0], n, 1e-2) for n in range(1, count + 1)]
        assert not any(result.skipped for result in results)
        return np.array([result[:2] for result in results]), dict(program.tensors())
