"""The plain Transformers script that loads a model and prints its first token."""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("model", "device", "precision", "prompt"):
    parser.add_argument(f"--{flag}", required=True)
options = parser.parse_args()

prompt = AutoTokenizer.from_pretrained(options.model)(options.prompt, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.precision))
tokens = model.to(options.device).generate(**prompt.to(options.device), max_new_tokens=1)
print(json.dumps({"token_ids": tokens[0, -1:].tolist()}))
