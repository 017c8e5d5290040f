"""What an unknown name is told, and how flags are spelt for Python."""

import pytest

import podtune
from podtune.cli import main
from podtune.settings.resolving import SETTINGS
from podtune.settings.spelling import as_keywords
from podtune.settings.suggestions import _ELSEWHERE


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        ("finetune", "gradient_accumulation_steps", "batch_size"),
        ("finetune", "per-device-train-batch-size", "batch_size"),
        ("finetune", "num_train_epochs", "epochs"),
        ("finetune", "output_dir", "output"),
        ("finetune", "lora_r", "lora_rank"),
        ("finetune", "save_steps", "save_every"),
        ("finetune", "max_length", "sequence_length"),
        ("generate", "max_length", "max_new_tokens"),
        ("generate", "do_sample", "temperature"),
    ],
)
def test_a_name_from_transformers_gets_ours(command, theirs, ours, capsys):
    assert main([command, f"--{theirs}", "1"]) == 2
    assert f"Did you mean --{ours}?" in capsys.readouterr().err
    with pytest.raises(podtune.InputError, match=rf"Did you mean {ours}\?"):
        (podtune.finetune if command == "finetune" else podtune.load)(**{theirs: 1})


def test_the_table_of_other_names_leads_to_settings():
    assert {ours for ours, *_ in _ELSEWHERE} <= set(SETTINGS)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("target_modules: [q_proj, v_proj]", "Did you mean lora_targets?"),
        ("adam_beta: 1", "Did you mean adam_beta1 or adam_beta2?"),
        ("zzz: 1", "`podtune COMMAND --help` lists them all."),
    ],
)
def test_an_unknown_key_in_a_file_gets_the_nearest(line, advice, tmp_path, capsys):
    (tmp_path / "my.yaml").write_text(line)
    assert main(["finetune", "--config", str(tmp_path / "my.yaml")]) == 2
    assert capsys.readouterr().err.endswith(f"{advice}\n")


def test_a_flag_like_no_other_is_sent_to_the_help(capsys):
    assert main(["finetune", "--zzz"]) == 2
    assert capsys.readouterr().err.endswith("--zzz. `podtune finetune --help` lists them all.\n")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Add --resume true, or --overwrite false.", "Add resume=True, or overwrite=False."),
        ("Raise --steps or --epochs.", "Raise steps or epochs."),
        ("Pass --top_p 0.9 --top_k 5 --device cpu.", "Pass top_p=0.9, top_k=5, device='cpu'."),
        ("--device is bad (--learning_rate 1e-05).", "device is bad (learning_rate=1e-05)."),
        ("--output my --seed 1 holds a run.", "output='my --seed 1' holds a run."),
        ("/a/my --seed 1/model lacks --seed 1.", "/a/my --seed 1/model lacks seed=1."),
        ("Pass --model org/gpt-j-6b.", "Pass model='org/gpt-j-6b'."),
        ("It's --prompt_format '{a} --tp 2'.", "It's prompt_format='{a} --tp 2'."),
        ("The model's --tp, and PEFT's.", "The model's tp, and PEFT's."),
        ("They differ in --data (a on one).", "They differ in data (a on one)."),
        ("Try `podtune evaluate --precision float32`.", None),
        ("Merge it: podtune convert --model a --output FOLDER.", None),
        ("Not 'a --tp 2', \"--dp\", org--model, a/--data, --data.csv or --nproc-per-node.", None),
    ],
)
def test_flags_become_keywords_and_other_text_stays(message, expected):
    assert as_keywords(message, {"output": "my --seed 1"}) == (expected or message)


def test_python_gets_keywords_and_the_command_line_keeps_flags(capsys):
    with podtune.load("tiny", max_new_tokens=1) as model:
        model.generate("a", top_k=2)
        assert "Warning: top_k and top_p have no effect" in capsys.readouterr().err
        with pytest.raises(podtune.InputError, match=r"^top_p must be .*, not '--top_p'"):
            model.generate("a", top_p="--top_p")
    assert main(["generate", "--model=tiny", "--prompt=a", "--top_k=2", "--max_new_tokens=1"]) == 0
    assert "Warning: --top_k and --top_p have no effect" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_use_keywords_and_know_what_was_derived(tmp_path, capfd):
    podtune.finetune("tiny", output=tmp_path / "a", steps=1, lora_rank=2)
    capfd.readouterr()
    podtune.finetune(tmp_path / "a/settings.yaml", output=tmp_path / "b", instances=2)
    assert "Raise steps or epochs" in capfd.readouterr().err
    again = {"output": tmp_path / "c", "lora_rank": 4, "instances": 1, "dry_run": True}
    assert podtune.finetune(tmp_path / "b/settings.yaml", **again).settings.lora_alpha == 8
