"""The table of commands, from which the command line, `--help` and the Python functions work.

To add a command, declare its flags in `settings/declared/`, write its module here, and give it a
row. For a Python function too, add one to `api.py`, with its keywords in `settings/keywords.py`.
A module is imported only when its command runs, since most bring in PyTorch.
"""

from dataclasses import dataclass
from typing import Any, Optional, Tuple, Type

from podtune.commands.calling import Call, call_here, call_in_workers
from podtune.distributed.cluster import translating_torch_errors
from podtune.distributed.launcher import needs_launch
from podtune.results import Callback
from podtune.settings import ServeSettings, declared

_FORMATS = "--prompt_format '{question} =>' --completion_format ' {answer}'"


@dataclass(frozen=True)
class Command:
    name: str
    settings: Type[declared.Settings]
    #: The dotted name of `run(settings)`, which returns a result that JSON can carry.
    run: str
    #: The dotted name of `show(result, settings)`, or None if `run` prints as it goes.
    show: Optional[str]
    #: Whether `--instances` runs it in several processes.
    launches: bool
    summary: str
    examples: Tuple[Tuple[str, str], ...]  # What each does, and its flags.
    memory_advice: str = ""
    footnote: Optional[str] = None
    #: The setting that takes the words which follow no flag.
    positional: Optional[str] = None

    def execute(
        self, settings: Any, callback: Optional[Callback] = None, quiet: bool = False
    ) -> Any:
        """Run the command, here or in worker processes, and return its result."""
        call = Call(self.run, settings, getattr(settings, "quiet", quiet), callback)
        with translating_torch_errors():
            if self.launches and needs_launch(settings.layout):
                return call_in_workers(call, settings.layout)
            return call_here(call)


_TABLE = [
    Command(
        name="finetune",
        settings=declared.FinetuneSettings,
        run="podtune.commands.finetune.run",
        show="podtune.commands.finetune.show",
        launches=True,
        summary="Fine-tune a model on examples.",
        examples=(
            ("A trial that needs no network", "--config tiny"),
            (
                "See what a table would teach",
                f"--model gpt2 --data faq.csv --output run --dry_run\n{_FORMATS}",
            ),
            (
                "Train an adapter, and validate it on a tenth of the data",
                "--model gpt2 --data train.jsonl --output run\n--lora_rank 8 --eval_fraction 0.1",
            ),
            ("Continue a run that was stopped", "--config run/settings.yaml --resume true"),
        ),
        memory_advice="`podtune plan` with the same flags says what to change.",
    ),
    Command(
        name="generate",
        settings=declared.GenerateSettings,
        run="podtune.commands.generate.run",
        show=None,
        launches=True,
        summary="Continue one prompt or many.",
        examples=(
            ("One prompt", "--model run/model --prompt 'Once upon a time' --temperature 0.8"),
            (
                "A line of JSON for each row of a table",
                "--model run/model --prompts new.csv --json",
            ),
            ("Type prompts, with the model loaded once", "--model run/model"),
        ),
        memory_advice=(
            "`podtune plan --job generate` with the same model and sizes says what to change."
        ),
    ),
    Command(
        name="serve",
        settings=ServeSettings,
        run="podtune.commands.serve.run",
        show=None,
        launches=True,
        summary="Answer requests over HTTP, with OpenAI's API.",
        examples=(
            ("For this machine, at http://127.0.0.1:8000/v1", "--model run/model"),
            (
                "For a network, with 16 answers at a time",
                "--model run/model --quantize int8 --batch_size 16\n--host 0.0.0.0 --api_key KEY",
            ),
        ),
        memory_advice="Lower --batch_size or --max_context, or give --quantize int8.",
        footnote="serve does not use --seed: a request gives its own, or gets a fresh one.",
    ),
    Command(
        name="evaluate",
        settings=declared.EvaluateSettings,
        run="podtune.commands.evaluate.run",
        show="podtune.commands.evaluate.show",
        launches=True,
        summary="Measure a model's loss on examples, and score the answers that it writes.",
        examples=(
            (
                "A tuned model, with the formats that it records",
                "--model run/model --data test.csv",
            ),
            (
                "Generate answers, score them and keep them",
                "--model run/model --data test.csv\n--metrics bleu,rouge --predictions answers.csv",
            ),
            ("Another model, to compare", f"--model gpt2 --data test.csv --json\n{_FORMATS}"),
        ),
        memory_advice="`podtune plan --job evaluate` with the same flags says what to change.",
    ),
    Command(
        name="compare",
        settings=declared.CompareSettings,
        run="podtune.commands.compare.run",
        show="podtune.commands.compare.show",
        launches=False,
        summary="Show how runs differ and which did best, and plot their curves.",
        examples=(
            ("Two runs, finished or not", "runs/a runs/b"),
            ("Every run in a folder", "runs/*/ --plot sweep.png"),
        ),
        positional="runs",
    ),
    Command(
        name="verify",
        settings=declared.VerifySettings,
        run="podtune.commands.verify.run",
        show="podtune.commands.verify.show",
        launches=True,
        summary="Compare a model, as split, with Transformers.",
        examples=(("Split four ways", "--model EleutherAI/gpt-neo-125m --tp 4"),),
        memory_advice="Lower --sequence_length, or give --offload disk.",
    ),
    Command(
        name="plan",
        settings=declared.PlanSettings,
        run="podtune.commands.plan.run",
        show="podtune.commands.plan.show",
        launches=False,
        summary="Show a job's layout and memory, without loading weights.",
        examples=(
            ("GPT-J 6B on a pod", "--config pod16"),
            ("LoRA on this machine", "--model EleutherAI/gpt-j-6b --lora_rank 8"),
        ),
    ),
    Command(
        name="convert",
        settings=declared.ConvertSettings,
        run="podtune.commands.convert.run",
        show="podtune.commands.convert.show",
        launches=False,
        summary="Write any readable model as a Hugging Face folder, a quantised one or GGUF.",
        examples=(
            ("An older layout", "--model old-download --output gpt-j"),
            ("Merge an adapter into its base", "--model run/adapter --output merged"),
            ("Save 4-bit weights", "--model run/model --output small --quantize int4"),
        ),
        footnote="convert uses only the CPU. Of the flags under Device, only --seed changes what "
        "it writes: it draws the text for --calibration_data.",
    ),
]
COMMANDS = {command.name: command for command in _TABLE}
