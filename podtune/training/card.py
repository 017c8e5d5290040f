"""Write the model card of `model/`, `adapter/` or `best/`.

A card is meant to be published. So it is made only from settings that are listed here, and has no
path, no example and no value from the data.
"""

import math
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence

import yaml

from modelling import checkpoint_shapes
from podtune.console import counted
from podtune.data.columns import Row, Template
from podtune.data.tally import Place
from podtune.training.best import BEST
from podtune.training.metrics import EVAL, INITIAL, Line
from podtune.training.run_folder import MODEL
from podtune.training.setup import Plan
from podtune.training.validations import Validations
from podtune.training.wording import as_text, figure, is_telling, label, scores_of

_SETTINGS = (
    *("batch_size", "sequence_length", "learning_rate", "schedule", "warmup_steps"),
    *("weight_decay", "max_grad_norm", "dropout", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("precision", "append_eos", "max_examples", "eval_fraction", "patience", "seed"),
)
_LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout")
_MOST_NEW_TOKENS = 100
_FOLDER = 'model_name = "."  # This folder, or its name on the Hub.'


class Card:
    def __init__(self, plan: Plan, settings: Mapping[str, Any], is_chat: bool) -> None:
        self._plan, self._settings, self._is_chat = plan, settings, is_chat
        self._config, self._source = plan.job.config, plan.job.source
        self._is_quantized = settings["quantize"] != "none"

    def text(self, result: str, metrics: Sequence[Line]) -> str:
        """Return the card of a result whose weights are those after the last of these lines."""
        is_adapter = self._config.lora is not None and result != MODEL
        is_dpo = "margin" in metrics[-1]
        sections = [
            f"---\n{yaml.safe_dump(self._front_matter(is_adapter, is_dpo), sort_keys=False)}---",
            *self._introduction(is_adapter, is_dpo),
            "## Use",
            *self._prompt_format(),
            _python(self._in_podtune(is_adapter)),
            *self._in_other_libraries(is_adapter),
            "## Results",
            *_results(metrics, is_best=result == BEST),
            "## Settings",
            _table(["Setting", "Value"], *self._setting_rows(is_dpo)),
        ]
        return "\n\n".join(sections) + "\n"

    @property
    def _hub_name(self) -> Optional[str]:
        name, repository, _ = self._source.location
        return name if repository and not repository.is_folder else None

    def _front_matter(self, is_adapter: bool, is_dpo: bool) -> Dict[str, Any]:
        matter: Dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
        if self._config.encoder is None:  # The Hub has no general task for an encoder-decoder.
            matter["pipeline_tag"] = "text-generation"
        if self._hub_name and not self._settings["from_scratch"]:
            matter["base_model"] = self._hub_name
            matter["base_model_relation"] = "adapter" if is_adapter else "finetune"
        return {**matter, "tags": ["podtune", *["lora"] * is_adapter, *["dpo"] * is_dpo]}

    def _introduction(self, is_adapter: bool, is_dpo: bool) -> Iterator[str]:
        config, (name, repository, adapter) = self._config, self._source.location
        base = "a model that was in a local folder" if repository else f"podtune's own `{name}`"
        if self._hub_name:
            revision = self._source.reference[1]
            base = f"[{name}](https://huggingface.co/{name})"
            base += f" at revision `{revision}`" if revision else ""
        if self._is_quantized:
            base += f", rounded to {self._settings['quantize']}"
        if self._settings["from_scratch"]:
            kind = f"A model trained from random weights, with the config of {base}"
        elif is_adapter:
            kind = f"A LoRA adapter for {base}"
        else:
            kind = f"A fine-tuned copy of {base}"
            kind += ", with a LoRA adapter merged in" * (config.lora is not None)
        size = sum(map(math.prod, checkpoint_shapes(config).values()))
        yield f"# A tuned {config.family.name} {'adapter' if is_adapter else 'model'}"
        notes = [f"{kind}.", f"The model has {counted(size, 'parameter')}."]
        if adapter:
            notes += ["Training began from an earlier adapter."]
        examples = counted(self._plan.data.training.records, "example")
        notes += [f"It was trained with podtune on {examples}{', by DPO' * is_dpo}."]
        if fresh := self._source.new_rows.fresh:
            notes += [f"It has {counted(len(fresh), 'new token')}."]
        yield " ".join(notes)

    def _prompt_format(self) -> Iterator[str]:
        prompt, completion, _ = self._source.formats
        if self._is_chat:
            yield "It was trained on chats, in the chat template of its tokenizer."
        elif prompt is None and completion is None:
            yield "It was trained on text as it stood, so a prompt needs no special format."
        else:
            yield "Its examples had this format, in which a `{name}` stands for a value:"
            named = {"prompt_format": prompt, "completion_format": completion}
            yield _python([f"{name} = {text!r}" for name, text in named.items() if text])

    @property
    def _prompt(self) -> str:
        """The line that makes a prompt, with a placeholder for each column."""
        if self._is_chat:
            return 'messages = [{"role": "user", "content": "Hello"}]'
        template = Template(self._source.formats.prompt or "Hello")
        names = tuple(dict.fromkeys(template.columns))
        return f"prompt = {template.fill(Row(Place(''), names, [f'<{n}>' for n in names]))!r}"

    @property
    def _limit(self) -> str:
        return f"max_new_tokens={min(_MOST_NEW_TOKENS, max(1, self._config.max_positions // 4))}"

    def _in_podtune(self, is_adapter: bool) -> List[str]:
        rounding = f', quantize="{self._settings["quantize"]}"' * (
            is_adapter and self._is_quantized
        )
        limit = self._limit
        answer = f"chat(messages, {limit})" if self._is_chat else f"generate(prompt, {limit})[0]"
        return [
            "import podtune\n",
            _FOLDER,
            self._prompt,
            f"with podtune.load(model_name{rounding}) as model:",
            f"    print(model.{answer}.text)",
        ]

    def _in_other_libraries(self, is_adapter: bool) -> Iterator[str]:
        if is_adapter and self._source.location.repository is None:
            return  # Only podtune has a built-in base.
        has_encoder = self._config.encoder is not None
        loader = f"Auto{'Peft' * is_adapter}ModelFor{'Seq2SeqLM' if has_encoder else 'CausalLM'}"
        if is_adapter:
            caveat = ", which does not round the base, so that its answers may differ"
            yield f"Or with PEFT{caveat * self._is_quantized}:"
            imports = f"from peft import {loader}\nfrom transformers import AutoTokenizer\n"
        else:
            yield "Or with Transformers:"
            imports = f"from transformers import {loader}, AutoTokenizer\n"
        encode = 'tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")'
        if self._is_chat:
            options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
            encode = f"tokenizer.apply_chat_template(\n    messages, {options}\n)"
        answer = "output" if has_encoder else "output[inputs.input_ids.shape[1] :]"
        lines = [
            imports,
            _FOLDER,
            self._prompt,
            "tokenizer = AutoTokenizer.from_pretrained(model_name)",
            f"model = {loader}.from_pretrained(model_name)",
            f"inputs = {encode}",
            f"output = model.generate(**inputs, do_sample=False, {self._limit})[0]",
            f"print(tokenizer.decode({answer}, skip_special_tokens=True))",
        ]
        yield _python(lines)

    def _setting_rows(self, is_dpo: bool) -> Iterator[List[str]]:
        names = [*_SETTINGS, *_LORA_SETTINGS * (self._config.lora is not None)]
        names += ["quantize"] * self._is_quantized + ["dpo_beta"] * is_dpo
        yield ["`steps`", str(self._plan.schedule.steps)]
        for name in names:
            value = self._settings[name]
            if value not in (None, ()):
                yield [f"`{name}`", as_text(value)]


def _results(metrics: Sequence[Line], is_best: bool) -> Iterator[str]:
    last, best = metrics[-1], Validations(metrics).best
    summary = f"These are the weights after step {last['step']:,}"
    summary += ", which had the lowest validation loss." if is_best else ", the last."
    summary += f" That step's training loss was {figure('loss', last['loss'])}."
    if best and best is not last:
        summary += f" The best step was {best['step']:,}, with a validation loss of "
        summary += f"{best['eval_loss']:.4f}."
    before, after = scores_of(metrics[0], INITIAL + EVAL), scores_of(last)
    yield summary + " It was not validated." * (not after)
    rows = [
        [label(n).capitalize(), figure(n, before[n]) if n in before else "", figure(n, after[n])]
        for n in after
        if is_telling(n, [before.get(n), after[n]])
    ]
    if rows:
        yield _table(["Validation", "Before training", "These weights"], *rows)


def _table(heading: List[str], *rows: List[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _python(lines: Sequence[str]) -> str:
    """A format is quoted on one line, so nothing in it can end the block."""
    return "\n".join(["```python", *lines, "```"])
