import pytest
from test_documented_commands import follow  # noqa: F401


@pytest.mark.slow
def test_the_tuned_model_answers_as_the_page_says(follow, downloaded):  # noqa: F811
    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    _, asked, followed_up = follow("docs/chat.md")
    assert "Yes, dogs travel free if they are on a lead.\n" in asked
    assert followed_up == "Boats leave Skerry Island at 10:00, 14:00 and 18:00.\n"
