"""Beam search beside Transformers, with the model's own generation config."""

import argparse
import os
import statistics
from functools import partial
from typing import Any, Callable, Dict, List

from .harness import race

# Model-written.
REPORT = (
    "The night ferry to the islands ran on {day} with a full deck for the first time this year. "
    "Its owners credit lower fares, while the crew point to a week of calm seas. "
)
TEXT = "".join(REPORT.format(day=day) for day in ("Monday", "Tuesday", "Friday", "Sunday") * 3)

_Work = Callable[[], List[int]]


def ours(model: str, precision: Any, decoding: Dict[str, Any], tp: int) -> _Work:
    import podtune

    loaded = podtune.load(model, device="cpu", precision=precision, tp=tp, batch_size=1, **decoding)
    return lambda: loaded.generate(TEXT)[0].token_ids


def transformers(model: str, precision: str, decoding: Dict[str, Any]) -> _Work:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
    loader = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    network: Any = loader.from_pretrained(model, dtype=getattr(torch, precision))
    tokenizer = AutoTokenizer.from_pretrained(model)

    @torch.inference_mode()
    def generate() -> List[int]:
        tokens = network.generate(**tokenizer(TEXT, return_tensors="pt"), **decoding)
        return tokens[0, -decoding["max_new_tokens"] :].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beams", description=__doc__)
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tp", nargs="+", type=int, default=[1])
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

    lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], options.tokens)
    job = (options.model, options.precision, {"num_beams": options.beams, **lengths})
    contenders = {"Transformers": partial(transformers, *job)}
    contenders.update({f"podtune, tp {tp}": partial(ours, *job, tp) for tp in options.tp})
    found = race(contenders, options.rounds)
    peer = found["Transformers"]
    print("| Program | Seconds | Speed | Peak GiB | Same tokens |\n" + "|---" * 5 + "|")
    for name, own in found.items():
        speed = statistics.median(a / b for a, b in zip(peer.seconds, own.seconds))
        same = "yes" if own.first_result == peer.first_result else "no"
        print(f"| {name} | {own.median:.2f} | {speed:.2f} | {own.peak_gib:.2f} | {same} |")


if __name__ == "__main__":
    main()
