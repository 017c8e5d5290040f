"""Transformers, eager and compiled. In float32 it is also the judge of everyone's tokens."""

from typing import TYPE_CHECKING, Any, Callable, List, Sequence

if TYPE_CHECKING:
    from ..batching import Prompts
    from ..decoding import Request
    from ..finetuning import Step


def _load(model: str, precision: str, device: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, precision)).to(device)


def trainer(step: "Step", compiled: bool) -> Callable[[], float]:
    """As its Trainer does it: fused AdamW, and autocast over float32 weights."""
    import torch

    network = _load(step.model, "float32", step.device).eval()  # Without dropout.
    weights = list(network.parameters())
    optimiser = torch.optim.AdamW(weights, step.learning_rate, weight_decay=0, fused=True)
    tokens = torch.tensor(step.tokens, device=step.device)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(step.device, torch.bfloat16, enabled=step.precision == "bfloat16"):
            return network(tokens, labels=tokens, use_cache=False).loss

    forward = torch.compile(loss_of) if compiled else loss_of

    def update() -> float:
        loss = forward(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return update


def decoder(request: "Request", compiled: bool) -> Callable[[], List[int]]:
    import torch

    network = _load(request.model, request.precision, request.device)
    prompt = torch.tensor([request.prompt_ids], device=request.device)
    options = dict.fromkeys(["min_new_tokens", "max_new_tokens"], request.new_tokens)
    if compiled:
        network.generation_config.cache_implementation = "static"
        if request.device == "cpu":  # On a GPU, a static cache makes `generate` compile.
            network.forward = torch.compile(network.forward, dynamic=False)

    @torch.inference_mode()
    def generate() -> List[int]:
        tokens = network.generate(prompt, do_sample=False, pad_token_id=request.eos, **options)
        return tokens[0, prompt.shape[1] :].tolist()

    if compiled:
        generate()  # The second call may compile again, since it finds a cache.
    return generate


def batcher(prompts: "Prompts", size: int) -> Callable[[], List[List[int]]]:
    """Sorted by length, to pad little. It stops on token ids, which is quicker than on text."""
    import torch
    from transformers import AutoTokenizer

    network = _load(prompts.model, prompts.precision, prompts.device)
    tokenizer = AutoTokenizer.from_pretrained(prompts.model, padding_side="left")
    tokenizer.pad_token, eos = tokenizer.eos_token, tokenizer.eos_token_id
    ends = {eos, *(n for token, n in tokenizer.get_vocab().items() if prompts.stop in token)}
    options = {"eos_token_id": sorted(ends), "pad_token_id": eos, "do_sample": False}

    @torch.inference_mode()
    def generate() -> List[List[int]]:
        encoded, results = tokenizer(prompts.texts).input_ids, {}
        order = sorted(range(len(encoded)), key=lambda n: len(encoded[n]))
        for start in range(0, len(order), size):
            numbers = order[start : start + size]
            batch = tokenizer.pad({"input_ids": [encoded[n] for n in numbers]}, return_tensors="pt")
            tokens = network.generate(
                **batch.to(prompts.device), max_new_tokens=prompts.most_new_tokens, **options
            )
            for number, new in zip(numbers, tokens[:, batch.input_ids.shape[1] :].tolist()):
                end = next((n for n, token in enumerate(new, 1) if token in ends), len(new))
                results[number] = new[:end]
        return [results[number] for number in sorted(results)]

    return generate


def ranks(request: "Request", continuations: Sequence[List[int]]) -> List[List[int]]:
    """The place of each token among float32's choices after the tokens before it, from 1."""
    import torch

    network, found = _load(request.model, "float32", request.device), []
    for new in continuations:
        tokens = torch.tensor([request.prompt_ids + new], device=request.device)
        with torch.inference_mode():
            logits = network(tokens[:, :-1]).logits[0, -len(new) :]
            logits[:, request.eos] = -torch.inf
        chosen = logits.gather(1, tokens[:, -len(new) :].T)
        found.append(((logits > chosen).sum(1) + 1).tolist())
    return found
