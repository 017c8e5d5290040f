"""Greedy decoding of one prompt, from its text to the new tokens."""

from typing import Callable, List

PROMPT = "The old lighthouse keeper climbed the stairs one last time, and"
NEW_TOKENS = 64


def ours(model: str, precision: str, tp: int) -> Callable[[], List[int]]:
    import podtune

    loaded = podtune.load(model, device="cpu", precision=precision, tp=tp, batch_size=1)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda: list(loaded.generate([PROMPT], **lengths)[0].token_ids)


def transformers(model: str, precision: str) -> Callable[[], List[int]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, precision))
    tokenizer = AutoTokenizer.from_pretrained(model)

    @torch.inference_mode()
    def generate() -> List[int]:
        tokens = network.generate(
            **tokenizer(PROMPT, return_tensors="pt"),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        return tokens[0, -NEW_TOKENS:].tolist()

    return generate
