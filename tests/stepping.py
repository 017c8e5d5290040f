"""Random batches, and a few steps on them by Transformers and by the training program."""

import copy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.training import AdamW, TrainingProgram

LENGTH = 24
SETTINGS = AdamW(eps=1e-6, weight_decay=0.1, max_grad_norm=0.5)


def random_batch(seed, rows=3, sources=False, length=LENGTH):
    """Packed rows with some padding, and the examples in them as (the model's inputs, labels)."""
    random = np.random.default_rng(seed)
    batch = Batch(*np.zeros((7 if sources else 4, rows, length), np.int32))
    batch.labels[:] = -1
    examples = []

    def fill(prefix, row):
        edges = [0, *sorted(random.choice(range(2, length + 1), 2, replace=False))]
        for segment, (start, end) in enumerate(zip(edges, edges[1:]), 1):
            tokens, labels = random.integers(257, size=(2, end - start))
            labels[: random.integers(end - start)] = -1
            getattr(batch, f"{prefix}tokens")[row, start:end] = tokens
            getattr(batch, f"{prefix}positions")[row, start:end] = range(end - start)
            getattr(batch, f"{prefix}segments")[row, start:end] = segment
            if not prefix:
                batch.labels[row, start:end] = labels
            yield torch.tensor(tokens)[None], torch.tensor(labels)

    for row in range(rows):
        targets = list(fill("", row))
        if sources:
            for (source, _), (tokens, labels) in zip(fill("source_", row), targets):
                examples.append(({"input_ids": source, "decoder_input_ids": tokens}, labels))
        else:
            examples += [({"input_ids": tokens}, labels) for tokens, labels in targets]
    return batch, examples


def batch_for(model, seed, **options):
    return random_batch(seed, sources=model.config.is_encoder_decoder, **options)


def reference_logits(model, examples):
    """And their labels."""
    logits = torch.cat([model(**inputs).logits[0] for inputs, _ in examples])
    return logits, torch.cat([labels for _, labels in examples])


def reference_steps(model, count):
    model = copy.deepcopy(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p in trained.values() if (p.dim() > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, SETTINGS.weight_decay), (False, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-2, eps=SETTINGS.eps)
    results = []
    for number in range(1, count + 1):
        logits, labels = reference_logits(model, batch_for(model, number)[1])
        loss = F.cross_entropy(logits, labels, ignore_index=-1)
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
        optimiser.step()
        results.append((loss.item(), norm.item()))
    return np.array(results), trained


def program_for(
    model,
    device="cpu",
    precision="float32",
    tp=2,
    dp=1,
    pieces=1,
    dropout=None,
    seed=0,
    lora=None,
    sequence_parallel=False,
    **options,
):
    device = Device(device, precision) if isinstance(device, str) else device
    config = device.model_config(model.config.to_dict(), tp, dropout, dp, pieces, sequence_parallel)
    options = {"micro_batch_size": 2, "sequence_length": LENGTH, **options}
    return TrainingProgram(replace(config, lora=lora), device, SETTINGS, seed=seed, **options)


def reader_of(model):
    """Transformers 5 calls every head `lm_head`, whatever the family's files call it."""
    state = model.state_dict()
    return {**state, "embed_out.weight": state["lm_head.weight"]}.__getitem__


def train(model, count=3, adapter=None, **options):
    with program_for(model, **options) as program:
        program.load(reader_of(model), "frozen")
        program.load(adapter.__getitem__ if adapter else reader_of(model))
        results = [program.step(batch_for(model, n)[0], n, 1e-2) for n in range(1, count + 1)]
        assert not any(result.skipped for result in results)
        return np.array([result[:2] for result in results]), dict(program.tensors())
