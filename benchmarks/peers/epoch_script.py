"""The plain Transformers script for one epoch. Each batch is padded to its longest example."""

import argparse
import csv

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

IGNORED = -100

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("model", "device", "precision", "data", "prompt_format", "completion_format"):
    parser.add_argument(f"--{flag}", required=True)
parser.add_argument("--output", required=True)
parser.add_argument("--updates", type=int, required=True)
parser.add_argument("--learning_rate", type=float, required=True)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
with open(options.data, newline="", encoding="utf-8") as file:
    records = list(csv.DictReader(file))
prompts = tokenizer([options.prompt_format.format(**each) for each in records]).input_ids
answers = tokenizer([options.completion_format.format(**each) for each in records]).input_ids
examples = [torch.tensor([*a, *b, tokenizer.eos_token_id]) for a, b in zip(prompts, answers)]

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
model.to(options.device).train()
optimiser = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0, fused=True)
schedule = get_linear_schedule_with_warmup(optimiser, 0, options.updates)
for batch in torch.randperm(len(examples)).tensor_split(options.updates):
    labels = pad_sequence([examples[n] for n in batch], True, IGNORED).to(options.device)
    tokens = labels.clamp(min=0)  # Padding on the right needs no attention mask.
    for row, n in zip(labels, batch):
        row[: len(prompts[n])] = IGNORED
    with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bfloat16"):
        loss = model(tokens, labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    schedule.step()
    optimiser.zero_grad()
model.save_pretrained(options.output)
tokenizer.save_pretrained(options.output)
