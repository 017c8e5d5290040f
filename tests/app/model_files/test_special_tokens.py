"""Start, end and added tokens, and chat templates, from a model's files into its exports."""

import json

import made_tokenizers
import pytest
import tiny_models
import transformers
from made_tokenizers import TEMPLATES
from test_hub_models import NAME, hub  # noqa: F401
from test_model_source import edit_json

import podtune
from podtune.model_files.chat_templates import open_templates
from podtune.model_files.source import open_model


def read(path):
    return json.loads(path.read_text())


def test_ids_that_are_ordinary_text_are_passed_over_and_not_exported(tmp_path, capsys):
    stale = {"bos_token_id": ord('"'), "eos_token_id": ord("#")}
    model = tiny_models.build("codegen", **stale)
    model.lm_head.bias.data[ord("#")] = 30
    folder = tiny_models.save(model, tmp_path / "model")
    edit_json(
        folder / "generation_config.json",
        eos_token_id=[256, ord("#")],
        forced_eos_token_id=ord("#"),
    )
    with podtune.load(folder, max_new_tokens=4) as loaded:
        assert loaded.generate("x")[0].text == "###"
    assert "gives 35 as the end token, but that is the ordinary text '#'" in capsys.readouterr().err

    exported = podtune.convert(model=folder, output=tmp_path / "out")
    for file in ("config.json", "generation_config.json"):
        assert {read(exported / file)[key] for key in stale} == {256}


def test_an_ordinary_end_id_stays_if_there_is_no_other(copy_model):
    folder = copy_model()
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, eos_token_id=10)
    assert open_model(str(folder)).eos_token_ids == [10]


def test_an_added_token_with_no_row_is_refused_only_where_it_is_used(copy_model, tmp_path):
    folder, tokenizer = copy_model(), tiny_models.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    (tmp_path / "data.txt").write_text("Some text.")
    run = podtune.finetune(
        model=folder, data=tmp_path / "data.txt", output=tmp_path / "run", steps=1
    )
    with podtune.load(run.model, max_new_tokens=1) as model:
        model.generate("a")
        with pytest.raises(podtune.InputError, match=r"holds \[PAD\]"):
            model.generate("a[PAD]")


def test_a_sentencepiece_model_is_a_vocabulary(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = tmp_path / "model"
    tiny_models.build("gptj", vocab_size=500, bos_token_id=1, eos_token_id=2).save_pretrained(
        folder
    )
    options = {"vocab_size": 500, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=made_tokenizers.PROSE, model_prefix=folder / "tokenizer", **options
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    exported = podtune.convert(model=folder, output=tmp_path / "out")
    for each in (folder, exported):
        assert open_model(str(each)).tokenizer.encode("the") == [1, *reference.encode("the")]
    assert read(exported / "tokenizer_config.json")["add_bos_token"] is True  # For Transformers 4.


def test_templates_are_kept_from_the_hub_to_an_export(hub, tmp_path):  # noqa: F811
    (hub.revisions["main"] / "chat_template.jinja").write_text(TEMPLATES["chatml"])
    exported = podtune.convert(model=NAME, output=tmp_path / "out")
    assert (exported / "chat_template.jinja").read_text() == TEMPLATES["chatml"]
    assert read(exported / "tokenizer_config.json")["chat_template"] == TEMPLATES["chatml"]


@pytest.mark.parametrize("form", ["files", "tokenizer_config.json", "chat_template.json"])
def test_named_templates_are_kept_by_a_run(copy_model, tmp_path, form):
    folder, named = copy_model(), {"default": TEMPLATES["chatml"], "brief": "{{ 'é' }}"}
    if form == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/brief.jinja").write_bytes(named["brief"].encode())
        (folder / "chat_template.jinja").write_text(named["default"])
    else:
        (folder / "chat_template.json").write_text("{}")
        edit_json(
            folder / form, chat_template=[{"name": n, "template": t} for n, t in named.items()]
        )
    run = podtune.finetune(
        "tiny",
        model=folder,
        output=tmp_path / "run",
        steps=1,
        lora_rank=1,
        sequence_length=64,
        tp=1,
    )
    for result in (run.model, run.adapter):
        assert transformers.AutoTokenizer.from_pretrained(result).chat_template == named
        listed = read(result / "tokenizer_config.json")["chat_template"]
        assert {each["name"]: each["template"] for each in listed} == named


def test_the_flag_takes_a_file_or_a_model(model_folder, tmp_path):
    made_tokenizers.tokenizer(template="phi3").save_pretrained(tmp_path / "other")
    (tmp_path / "own.txt").write_text(TEMPLATES["phi3"])
    for name in ("other", "own.txt"):
        exported = podtune.convert(
            model="tiny", chat_template=tmp_path / name, output=tmp_path / f"{name}-out"
        )
        assert open_model(str(exported)).tokenizer.chat_template == TEMPLATES["phi3"]
    (tmp_path / "empty.jinja").write_text("\n")
    faults = {
        model_folder("gptj"): "has no chat template",
        tmp_path / "absent.jinja": "cannot be read: No such file",
        tmp_path / "empty.jinja": "holds no usable chat template",
    }
    for name, message in faults.items():
        with pytest.raises(podtune.InputError, match=message):
            podtune.convert(model="tiny", chat_template=name, output=tmp_path / "out")


def test_a_json_file_is_never_itself_the_template_whatever_the_case_of_its_name(tmp_path):
    (tmp_path / "TEMPLATE.JSON").write_text('{"chat_template": "{{ messages }}"}')
    assert open_templates(str(tmp_path / "TEMPLATE.JSON")) == "{{ messages }}"
