"""lm-eval's `local-completions` against the server, and its Transformers back end beside it."""

import json

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.slow

# Model-written.
QUESTIONS = [
    ("The capital of Peru is", ["Lima", "Oslo", "Cairo"]),
    ("A café sells", ["crème brûlée", "nails", "😀"]),
    ("Two and two make", ["four", "five", "twenty-two"]),
    ("After the long storm had passed over the harbour, " * 3 + "the boats", ["left", "sang", "a"]),
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "answers", "doc_to_target": 0},
    "loglikelihood": {"doc_to_target": "likeliest", "target_delimiter": ""},
    "loglikelihood_rolling": {"doc_to_target": "question", "doc_to_text": ""},
    "generate_until": {
        "doc_to_target": "likeliest",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False},
    },
}


@torch.no_grad()
def likeliest(reference, text):
    """The next character, if the model's first choice is one."""
    token = int(reference(torch.tensor([list(text.encode())])).logits[0, -1].argmax())
    return chr(token) if token < 128 else "x"


def test_the_scores_are_those_of_transformers(server, folder, reference, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    questions = [*QUESTIONS, *((f"Count to {n}:", ["1", "2", "3"]) for n in range(6))]
    rows = [
        {"question": text, "answers": answers, "likeliest": likeliest(reference, text)}
        for text, answers in questions
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": data}
        task.update({"test_split": "test", "doc_to_text": "question", **own})
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(back_end, **arguments):
        options = {"task_manager": manager, "batch_size": 3, "device": "cpu", "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(back_end, arguments, list(TASKS), **options)

    expected = evaluate("hf", pretrained=str(folder), dtype="float32")
    route = {"base_url": f"{server.url}/completions", "max_length": 512, "max_retries": 1}
    found = evaluate("local-completions", model=str(folder), **route)
    for kind in TASKS:
        scores = {k: v for k, v in expected["results"][kind].items() if isinstance(v, float)}
        assert scores
        assert {k: found["results"][kind][k] for k in scores} == pytest.approx(scores, rel=1e-4)
        ours, theirs = ([s["resps"] for s in each["samples"][kind]] for each in (found, expected))
        if kind == "generate_until":
            assert ours == theirs
        else:
            np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), rtol=1e-4)
    assert 0 < found["results"]["loglikelihood"]["acc,none"] < 1
