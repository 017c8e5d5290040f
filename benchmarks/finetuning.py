"""One AdamW step with clipping, on full rows in which every token is supervised."""

from typing import Callable

import numpy as np

LEARNING_RATE = 5e-5


def _tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(50000, size=(rows, length))


def ours(model: str, precision: str, rows: int, length: int, tp: int) -> Callable[[], float]:
    from podtune.data.batches import Batch
    from podtune.device import choose_device
    from podtune.files.source import open_model
    from podtune.programs.training import AdamW, TrainingProgram

    device, source = choose_device("cpu", precision), open_model(model)
    config = device.model_config(source.hf_config, tp, dropout=0.0)
    program = TrainingProgram(
        config, device, AdamW(), micro_batch_size=rows, sequence_length=length, seed=0
    ).__enter__()
    source.weights(config).load_into(program)
    tokens = _tokens(rows, length)
    labels = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    batch = Batch(tokens, labels, np.tile(np.arange(length), (rows, 1)), np.ones_like(tokens))
    return lambda: program.step(batch, 1, LEARNING_RATE).loss


def transformers(model: str, precision: str, rows: int, length: int) -> Callable[[], float]:
    """As its Trainer does it: fused AdamW, and autocast over float32 weights."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    tokens = torch.tensor(_tokens(rows, length))

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = network(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step
