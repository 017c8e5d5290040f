"""Exported files give our token ids and greedy tokens in llama.cpp."""

import json

import made_tokenizers
import pytest
import tiny_models
import torch
import transformers
from llama_server import serving
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import podtune
from podtune.model_files.source import open_model

pytestmark = pytest.mark.slow
pytest.importorskip("gguf")

TEXTS = [
    "90125+4488",
    "We walked\n\nto the harbour",
    "Crème brûlée 🍮",
    "They're   FAR off,\tit's theHarbour's 12345.\r\n/ x  ",
]
CHAT = [
    {"role": "user", "content": "Where did we walk?"},
    {"role": "assistant", "content": "To the <quay> at 10."},
    {"role": "user", "content": "Why?"},
]
_ORIGINAL = "original_max_position_embeddings"
_GROUPED = {"hidden_size": 48, "num_attention_heads": 8, "num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 32}
_LINEAR = {"rope_type": "linear", "factor": 3.0}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"type": "longrope", "short_factor": [1.5, 2.5], "long_factor": [4.0, 9.0]}
_NO_WINDOW = {"sliding_window": None}
_QWEN = {"use_sliding_window": False}
MODELS = {
    "gptj": ("gptj", {}),
    "gptj, tied": ("gptj", {"tie_word_embeddings": True}),
    "codegen": ("codegen", {}),
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {}),
    "neox, in turn": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "neox, linear": ("gpt_neox", {"rope_scaling": _LINEAR, "tie_word_embeddings": True}),
    "llama": ("llama", _GROUPED),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, llama3": ("llama", {"rope_scaling": _LLAMA3}),
    "llama, odd yarn": ("llama", {"rope_scaling": {**_YARN, "beta_slow": 0.01}}),
    "mistral": ("mistral", _NO_WINDOW),
    "qwen2": ("qwen2", {**_QWEN, **_GROUPED}),
    "qwen2, yarn": ("qwen2", {**_QWEN, "rope_scaling": {**_YARN, "attention_factor": 1.5}}),
    "qwen3": ("qwen3", _QWEN),
    "qwen3, yarn": ("qwen3", {**_QWEN, "rope_scaling": _YARN}),
    "phi3": ("phi3", _NO_WINDOW),
    "phi3, longrope": ("phi3", {**_NO_WINDOW, "rope_scaling": _LONGROPE, _ORIGINAL: 100}),
    "gemma3": ("gemma3_text", {}),
    "gemma3, linear": ("gemma3_text", {"rope_scaling": _LINEAR, "num_hidden_layers": 5}),
    "gemma3, yarn": ("gemma3_text", {"rope_scaling": _YARN}),
    "gemma3, all global": ("gemma3_text", {"sliding_window_pattern": 1}),
    "gemma3, 62 layers": ("gemma3_text", {"num_hidden_layers": 62}),
}
#: The server fails on a reply that is not UTF-8, so tiny models are kept to ASCII.
_BANNED = list(range(128, 257))


def export(model, tmp_path, **flags):
    return podtune.convert(model=model, output=tmp_path / "model.gguf", **flags)


def greedy(model, prompt, count, **options):
    with podtune.load(model, precision="float32", max_context=100, **options) as loaded:
        return loaded.generate(prompt, max_new_tokens=count, temperature=0)[0].token_ids


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_gives_our_greedy_tokens(name, tmp_path):
    family, options = MODELS[name]
    model = tiny_models.build(
        family, max_position_embeddings=128, **json.loads(json.dumps(options))
    )
    folder = tiny_models.save(model, tmp_path / "model")
    model.generation_config.suppress_tokens = _BANNED
    model.generation_config.save_pretrained(folder)
    prompt = list(b"Once upon a time, by the harbour")
    with serving(export(folder, tmp_path)) as server:
        bans = [[token, False] for token in _BANNED]
        reply = server.complete(prompt, 40, logit_bias=bans, n_probs=1)
    assert reply["tokens"] == greedy(folder, bytes(prompt).decode(), 40)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply["tokens"]])).logits[0, len(prompt) - 1 : -1]
    theirs = [step["top_logprobs"][0]["logprob"] for step in reply["completion_probabilities"]]
    assert theirs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=0.005)


def assert_same_ids(server, model, texts=TEXTS):
    tokenizer = open_model(str(model)).tokenizer
    for text in texts:
        assert server.tokenize(text) == tokenizer.encode(text), text
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
        rendered = server.ask("/apply-template", messages=CHAT)["prompt"]
        assert server.tokenize(rendered) == tokenizer.encode(chat, add_special_tokens=False)


def saved_with(tokenizer, tmp_path):
    """With more rows than tokens, as many models have."""
    return made_tokenizers.save_model(tmp_path / "model", tokenizer, vocab_size=len(tokenizer) + 3)


@pytest.mark.parametrize(
    ("kind", "adds", "template"),
    [
        ("bytes", "$A", "chatml"),
        ("bytes", "<s> $A", "llama3"),
        ("prepend", "<s> $A", "gemma"),
        ("prepend", "$A", "phi3"),
        ("metaspace", "<s> $A", None),
    ],
)
def test_texts_and_chats_get_our_ids(kind, adds, template, tmp_path):
    tokenizer = made_tokenizers.tokenizer(kind, adds, template)
    tokenizer.add_tokens(transformers.AddedToken("<quay>", normalized=False))
    folder = saved_with(tokenizer, tmp_path)
    with serving(export(folder, tmp_path)) as server:
        assert_same_ids(server, folder, [*TEXTS, made_tokenizers.PROSE.read_text()])


def test_chats_get_our_ids_where_only_a_first_word_gets_a_space(tmp_path, capsys):
    tokenizer = made_tokenizers.tokenizer("metaspace", "<s> $A", "mistral")
    folder = saved_with(tokenizer, tmp_path)
    with serving(export(folder, tmp_path)) as server:
        assert_same_ids(server, folder, [f" {text}" for text in TEXTS])
    assert "Begin a plain prompt with a space" in " ".join(capsys.readouterr().err.split())


def test_a_tokenizer_of_gemmas_kind_gets_our_ids(tmp_path):
    tokenizer = made_tokenizers.tokenizer("prepend", "<s> $A", "gemma")
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([transformers.AddedToken(t, normalized=False) for t in ("\n\n", "▁the")])
    folder = saved_with(tokenizer, tmp_path)
    with serving(export(folder, tmp_path)) as server:
        assert_same_ids(server, folder)
        assert (
            server.ask("/detokenize", tokens=server.tokenize("a the", False))["content"] == "a the"
        )


def test_phi3s_markers_swallow_the_space_after_them(tmp_path):
    markers = ["</s>", "<|user|>", "<|assistant|>", "<|end|>"]
    markers = [transformers.AddedToken(text, rstrip=True, normalized=False) for text in markers]
    tokenizer = made_tokenizers.tokenizer(
        "prepend", "$A", "phi3", ["<unk>", "<|endoftext|>", *markers]
    )
    folder = saved_with(tokenizer, tmp_path)
    with serving(export(folder, tmp_path)) as server:
        assert_same_ids(server, folder)


_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*"
)


@pytest.mark.parametrize(
    ("pattern", "digits", "ignore_merges"),
    [
        (_WORDS, r"\p{N}", False),
        (_WORDS, r"\p{N}{1,3}", False),
        (_WORDS, r"\p{N}{1,3}", True),
        (_CASED.replace("SUFFIX", ""), r"\p{N}", True),
        (_CASED.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"), r"\p{N}{1,3}", False),
        (None, None, False),
    ],
    ids=["Qwen", "Phi-4", "Llama 3", "Mistral NeMo", "Phi-4-mini", "SmolLM2"],
)
def test_each_way_of_splitting_gets_our_ids(pattern, digits, ignore_merges, tmp_path):
    # Merges that are learnt without any splits cross every boundary, and so show a wrong one.
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=["</s>"], **options))
    content = json.loads(backend.to_str())
    content["model"]["vocab"].setdefault("Ġwalked", len(content["model"]["vocab"]))
    content["model"]["ignore_merges"] = ignore_merges
    backend = Tokenizer.from_str(json.dumps(content))
    split = pre_tokenizers.Digits(individual_digits=True)
    if pattern:
        split = pre_tokenizers.Split(Regex(pattern.replace("DIGITS", digits) + _TAIL), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    folder = saved_with(tokenizer, tmp_path)
    with serving(export(folder, tmp_path)) as server:
        assert_same_ids(server, folder)


def test_it_stops_at_an_end_of_turn_that_llama_cpp_does_not_know_by_name(tmp_path):
    template = made_tokenizers.TEMPLATES["chatml"].replace("<|im_end|>", "<over>")
    tokenizer = made_tokenizers.tokenizer(template=template, markers=["<|im_start|>", "<over>"])
    end = tokenizer.convert_tokens_to_ids("<over>")
    with serving(export(saved_with(tokenizer, tmp_path), tmp_path)) as server:
        reply = server.complete("We", 5, logit_bias=[[end, 100]])
    assert (reply["tokens"], reply["stop_type"]) == ([end], "eos")


@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"],
)
def test_a_real_model_gives_our_ids_and_greedy_tokens(name, downloaded, tmp_path):
    prompt = "The lighthouse keeper climbed the stairs, and"
    file = export(downloaded(name), tmp_path, save_precision="float32")
    with serving(file) as server:
        assert_same_ids(server, name)
        tokens = server.complete(prompt, 40)["tokens"]
    file.unlink()
    assert tokens == greedy(name, prompt, 40)


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_a_rounded_chat_model_answers_and_stops(flags, downloaded, tmp_path):
    file = export(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path, **flags)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(file) as server:
        reply = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=150)
    file.unlink()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"
