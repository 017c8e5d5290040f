"""One tiny GPT-J, written in each of the ways that finetuneanon's fork and its converters have."""

import json
import re

import tiny_models
import torch

CONFIG = {
    "model_type": "gpt_neo",
    "architectures": ["GPTNeoForCausalLM"],
    "jax": True,
    "rotary": True,
    "rotary_dim": 4,
    "num_layers": 2,
    "num_heads": 4,
    "hidden_size": 32,
    "intermediate_size": None,
    "max_position_embeddings": 64,
    "vocab_size": 257,
    "attention_types": [["global"], 2],  # One level short, which stock Transformers refuses.
    "window_size": 8,
    "tie_word_embeddings": True,  # The fork does not obey it.
    "bos_token_id": tiny_models.EOS,
    "eos_token_id": tiny_models.EOS,
}


def official_model():
    """Its values are those of float16, so that every layout can hold them exactly."""
    model = tiny_models.build("gptj")
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    return model


def fork_tensors():
    tensors = {}
    for name, parameter in official_model().named_parameters():
        name = re.sub(r"attn\.", "attn.attention.", name)
        name = name.replace("fc_in", "c_fc").replace("fc_out", "c_proj")
        tensor = parameter.detach().half()
        tensors[name] = tensor.T.contiguous().T if tensor.dim() == 2 else tensor
    for layer in range(2):
        stale = {
            "bias": torch.ones(1, 1, 64, 64).tril().bool(),
            "masked_bias": torch.tensor(-1e9),
            "scale_attn": torch.tensor(8**0.5),
            "sin": torch.zeros(64, 2),
            "cos": torch.ones(64, 2),
        }
        tensors.update({f"transformer.h.{layer}.attn.attention.{k}": v for k, v in stale.items()})
    return tensors


def write_config(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **changes}))
    tiny_models.tokenizer().save_pretrained(folder)


def official(folder):
    return tiny_models.save(official_model(), folder)


def one_file(folder, tensors=None):
    write_config(folder)
    torch.save(tensors or fork_tensors(), folder / "pytorch_model.bin")
    return folder


def pieces(folder, tensors=None, subfolder=None):
    """Every third piece is raw, and the index remembers directories that have gone."""
    write_config(folder, subfolder=subfolder, is_split=True)
    place = folder / (subfolder or "")
    place.mkdir(parents=True, exist_ok=True)
    index = {}
    for number, (name, tensor) in enumerate((tensors or fork_tensors()).items()):
        file = f"b{number}.pt"
        entry = ("", "chpt/", "/content/chpt/", "C:\\chpt\\")[number % 4] + file
        if number % 3 == 0 and tensor.dtype == torch.float16:
            (place / file).write_bytes(tensor.numpy().tobytes())
            index[name] = (entry, tensor.shape)
        else:
            torch.save(tensor, place / file, _use_new_zipfile_serialization=number != 5)
            index[name] = entry
    torch.save(index, place / "m.pt")
    return folder


LAYOUTS = [official, one_file, pieces]
