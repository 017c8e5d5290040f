"""podtune with the versions that go with the Poplar SDK. `make test-py38` runs this."""

import importlib
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
import transformers

import podtune

EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGES = ["podtune", "modelling", "popxl_torch", "popxl", "popxl_addons", "popart", "popdist"]
# These packages need a library that has no suitable release for Python 3.8.
LACKING = {
    "podtune.harness": "lm_eval",
    "podtune.model_files.gguf": "gguf",
    "popxl_torch.engine.backends.cuda.jit": "triton",
}


def check_versions():
    assert sys.version_info[:2] == (3, 8), sys.version
    for library, release in [(numpy, "1."), (torch, "2.4."), (transformers, "4.46.")]:
        assert library.__version__.startswith(release), (library.__name__, library.__version__)


def compile_every_file():
    for name in PACKAGES:
        for file in Path(importlib.import_module(name).__file__).parent.rglob("*.py"):
            compile(file.read_bytes(), file, "exec")


def import_every_module():
    for name in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if module.name.endswith("__main__"):
                continue
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name != LACKING.get(module.name.rpartition(".")[0]):
                    raise


def command(*words):
    arguments = [sys.executable, "-m", podtune.__name__, *map(str, words)]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_and_generate(folder):
    preset = ["--config", "tiny", "--device", "ipu_model"]
    command("finetune", *preset, "--output", folder)
    text = command("generate", *preset, "--model", folder / "model", "--prompt", "Capital of Peru:")
    assert text == " Lima\n", text


def adapt_and_measure(folder):
    """From a CSV, through LoRA and validation, to quantised scores and beams."""
    job = {"device": "ipu_model", "tp": 2, "scratch_dir": folder / "scratch"}
    data = {"data": EXAMPLES / "tickets.xlsx", "sequence_length": 64}
    data.update(prompt_format="{message}", completion_format=" {team}")
    options = {"lora_rank": 2, "steps": 2, "eval_fraction": 0.1, "sequence_parallel": True}
    podtune.finetune(model="tiny", output=folder / "lora", **job, **data, **options)
    assert (folder / "lora" / "loss.png").exists()
    merged = podtune.evaluate(model=folder / "lora" / "model", **job, **data)
    rounded = podtune.evaluate(model=folder / "lora" / "adapter", quantize="int4", **job, **data)
    assert 0 < abs(rounded.loss - merged.loss) < 0.05, (rounded, merged)
    podtune.finetune(config="tiny-seq2seq", output=folder / "seq2seq", steps=2, **job)
    with podtune.load(folder / "seq2seq" / "model", num_beams=2, **job) as model:
        assert len(model.generate("abc", min_new_tokens=3, max_new_tokens=3)[0].token_ids) == 3


def export_for_transformers_4(folder):
    """Configs as Transformers 5 writes them become ones that this release reads alike."""
    from podtune.model_files.tiny import byte_tokenizer

    shared = {
        "vocab_size": 257,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
    }
    rope = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
    t5 = {"d_kv": 8, "num_decoder_layers": 1}
    newer = {
        "gpt_neox": {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}},
        "llama": {"rope_parameters": rope, "num_key_value_heads": 2},
        "t5": {"tie_word_embeddings": True, "scale_decoder_outputs": False, **t5},
    }
    prompt = list(b"A prompt of a few dozen bytes, to turn by")
    for kind, options in newer.items():
        base, run = folder / kind, folder / f"{kind}-run"
        byte_tokenizer().save_pretrained(base)
        config = {"model_type": kind, "intermediate_size": 48, "d_ff": 48, **shared, **options}
        (base / "config.json").write_text(json.dumps({**config, "eos_token_id": 256}))
        podtune.finetune("tiny", model=base, from_scratch=True, steps=1, output=run, device="cpu")
        with podtune.load(run / "model", precision="float32", max_context=64) as model:
            [ours] = model.generate([prompt], max_new_tokens=1)
        inputs = {"decoder_input_ids": torch.tensor([[0]])} if kind == "t5" else {}
        loader = transformers.AutoModelForSeq2SeqLM if inputs else transformers.AutoModelForCausalLM
        logits = loader.from_pretrained(run / "model")(torch.tensor([prompt]), **inputs).logits
        theirs = logits[0, -1].log_softmax(0)[ours.token_ids[0]].item()
        assert abs(ours.logprobs[0] - theirs) < 1e-4, (kind, ours.logprobs, theirs)


def run_a_plain_program():
    launcher = [sys.executable, "-m", "popxl_torch", str(EXAMPLES / "plain_popxl.py")]
    subprocess.run(launcher, check=True)


if __name__ == "__main__":
    check_versions()
    compile_every_file()
    import_every_module()
    assert json.loads(command("plan", "--config", "pod64", "--json"))["fits"]
    with tempfile.TemporaryDirectory() as scratch:
        train_and_generate(Path(scratch, "run"))
        adapt_and_measure(Path(scratch))
        export_for_transformers_4(Path(scratch))
    run_a_plain_program()
    print(f"The tiny models train and generate on ipu_model under Python {sys.version.split()[0]}.")
