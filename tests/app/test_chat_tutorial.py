import pytest
import test_documented_commands
from test_documented_commands import follow  # noqa: F401

from podtune.cli import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_the_commands_run_with_training_cut_to_one_step(follow, downloaded, monkeypatch):  # noqa: F811
    def briefly(words):
        if words[0] == "finetune":  # The dry run prints the plan that the page shows.
            return main([*words, "--dry_run"]) or main([*words, "--steps", "1"])
        return main([*words, "--max_new_tokens", "4"])

    downloaded(MODEL)
    monkeypatch.setattr(test_documented_commands, "main", briefly)
    *_, followed_up = follow("docs/chat.md")
    assert followed_up.strip()


@pytest.mark.soak
def test_the_tuned_model_answers_as_the_page_says(follow, downloaded):  # noqa: F811
    downloaded(MODEL)
    _, asked, followed_up = follow("docs/chat.md")
    assert "Yes, dogs travel free if they are on a lead.\n" in asked
    assert followed_up == "Boats leave Skerry Island at 10:00, 14:00 and 18:00.\n"
