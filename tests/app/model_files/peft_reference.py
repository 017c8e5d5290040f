"""Adapters that PEFT makes, and logits from it and from podtune."""

import json
import warnings

import numpy as np
import peft
import torch
import transformers

from podtune.device import choose_device
from podtune.generation.slots import Slots
from podtune.model_files.source import open_model
from podtune.programs.generation import GenerationProgram

PROMPT = list(b"An adapter on a base")


def load_base(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def make_adapter(base, folder, safe_serialization=True, rows=None, **options):
    """Saves one in which every trained value is random, and returns the model that has it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options})
        model, generator = load_base(base), torch.Generator().manual_seed(0)
        if rows:
            torch.manual_seed(0)
            model.resize_token_embeddings(rows)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()


def edit_options(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def their_logits(model, prompt=PROMPT):
    """Those of the token after the prompt, or for an encoder-decoder, of its answer's first."""
    inputs = {"input_ids": torch.tensor([prompt])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
    with torch.no_grad():
        return model(**inputs).logits[0, -1]


def our_logits(model, tp=2, prompt=PROMPT, **naming):
    device, source = choose_device("cpu", "float32"), open_model(str(model), **naming)
    config = device.model_config(source.hf_config, tp)
    weights = source.weights(config)
    with GenerationProgram(config, device, slots=1, capacity=config.max_positions) as program:
        weights.load_into(program)
        return torch.tensor(np.array(Slots(program).prefill(0, prompt)))


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
