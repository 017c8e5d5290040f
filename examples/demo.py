"""Teaches GPT-Neo 125M, split two ways, to turn a booking into JSON. Run by `make demo`.

The examples in bookings.jsonl are model-written. None has the cities or wordings asked below.
"""

from pathlib import Path

import podtune

BASE_MODEL = "EleutherAI/gpt-neo-125m"
UNSEEN = [
    "Could I get a table in Toronto for six on Sunday? =>",
    "My family of 5 arrives in Berlin on Tuesday. =>",
    "Friday works for the three of us, somewhere in Tokyo. =>",
]


def show_answers(title: str, model: str) -> None:
    with podtune.load(model, tp=2, batch_size=len(UNSEEN)) as loaded:
        results = loaded.generate(UNSEEN, max_new_tokens=20)
    print(f"\n{title}")
    for result in results:
        print(f"  {result.prompt} {' '.join(result.text.split())}")
    print(flush=True)


def main() -> None:
    show_answers("Before fine-tuning:", BASE_MODEL)
    run = podtune.finetune(
        model=BASE_MODEL,
        data=Path(__file__).with_name("bookings.jsonl"),
        output="runs/demo",
        overwrite=True,
        tp=2,
        steps=50,
        batch_size=1,
        sequence_length=72,
        learning_rate=1e-4,
        warmup_steps=5,
    )
    show_answers("After fine-tuning:", str(run.model))
    print(f'Try your own:\n  .venv/bin/podtune generate --model {run.model} --prompt "... =>"')


if __name__ == "__main__":
    main()
