"""Small tokenizers of the kinds that models have, and chat templates of the stock shapes."""

import functools
import json
from pathlib import Path

import tiny_models
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

PROSE = Path(__file__).with_name("modelling") / "prose.txt"
MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
]
KINDS = ("bytes", "metaspace", "prepend")


@functools.lru_cache(maxsize=None)
def _trained(kind):
    backend = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    texts = [*PROSE.read_text().splitlines(), *["We walked to the harbour", "\n\n"] * 50]
    backend.train_from_iterator(texts, trainers.BpeTrainer(**options))
    if kind == "prepend":  # As Llama 2's file has it.
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    content = json.loads(backend.to_str())
    if kind != "bytes":
        vocabulary = content["model"]["vocab"]
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    return json.dumps({**content, "pre_tokenizer": None} if kind == "prepend" else content)


def tokenizer(kind="bytes", adds="$A", template=None, markers=MARKERS):
    """`adds` is what the default call makes of a text, such as "<s> $A"."""
    backend = Tokenizer.from_str(_trained(kind))
    backend.post_processor = processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )
    made.add_tokens(markers, special_tokens=True)
    made.chat_template = TEMPLATES.get(template, template)
    return made


def save_model(folder, made, family="gptj", **config):
    config = {"vocab_size": len(made), "bos_token_id": 0, "eos_token_id": 1, **config}
    tiny_models.build(family, **config).save_pretrained(folder)
    made.save_pretrained(folder)
    return folder


def _each(turn, header, before="", after=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    ending = "{% if add_generation_prompt %}{{ " + header + " }}{% else %}" + after + "{% endif %}"
    return before + loop + ending


_CHATML_HEADER = r"'<|im_start|>assistant\n'"
TEMPLATES = {
    "chatml": _each(
        r"{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}", _CHATML_HEADER
    ),
    "llama3": _each(
        r"{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim }}"
        "<|eot_id|>",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        before="{{ bos_token }}",
    ),
    # The system message moves to the last question.
    "mistral": _each(
        "{% if m.role == 'user' %}[INST] "
        "{% if messages[0].role == 'system' and loop.revindex <= 2 %}"
        r"{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% endif %}",
        "''",
        before="{{ bos_token }}",
    ),
    "llama2": _each(
        "{% if m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}"
        "{% else %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}{% endif %}",
        "''",
    ),
    "gemma": _each(
        "{% if m.role == 'system' %}{{ raise_exception('No system role here') }}{% endif %}"
        r"<start_of_turn>{{ ('model' if m.role == 'assistant' else m.role) + '\n' }}"
        r"{{ m.content | trim + '<end_of_turn>\n' }}",
        r"'<start_of_turn>model\n'",
        before="{{ bos_token }}",
    ),
    "phi3": _each(
        r"{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}",
        r"'<|assistant|>\n'",
        after="{{ eos_token }}",
    ),
    # Only the last answer has a reasoning block, and it always has one.
    "qwen3": _each(
        r"{{ '<|im_start|>' + m.role + '\n' }}{% set parts = m.content.split('</think>') %}"
        "{% if m.role == 'assistant' and loop.last %}"
        r"{{ '<think>\n' + (parts[0].replace('<think>', '').strip() if parts[1:] else '') }}"
        r"{{ '\n</think>\n\n' }}{% endif %}{{ parts[-1].lstrip('\n') + '<|im_end|>\n' }}",
        _CHATML_HEADER,
    ),
    "opens_reasoning": _each(
        "{{ '<|' + m.role + '|>' + m.content + (eos_token if m.role == 'assistant' else '') }}",
        r"'<|assistant|><think>\n'",
    ),
    "closes_reasoning": _each(
        "<|{{ m.role }}|>{% if m.role == 'assistant' %}</think>{{ m.content + eos_token }}"
        "{% else %}{{ m.content }}{% endif %}",
        "'<|assistant|><think>'",
    ),
    # The next role's marker closes a turn.
    "markers": _each(r"{{ '<|' + m.role + '|>\n' + m.content }}", r"'<|assistant|>\n'"),
    "words": _each(r"{{ m.role | upper + ': ' + m.content + '\n' }}", "'ASSISTANT:'"),
}
