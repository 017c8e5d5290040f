"""Checkpoints hold these digests and rely on these batches. Version 0.1.0 gave the same."""

import hashlib
import json

import pytest

from podtune.data.batches import Batches
from podtune.model_files import tiny

PAIRS = [
    {"prompt": f"Q{n % 90} {'é' * (n % 19)}", "completion": "a" * (n % 23)} for n in range(600)
]
TEXT = "".join(f"Line {n} {'word ' * (n % 7)}\n" + "\n" * (n % 3 == 0) for n in range(400))
FILES = {
    "pairs.jsonl": "\n".join(map(json.dumps, PAIRS)),
    "table.csv": "q;a\n" + "".join(f"{each['prompt']};{each['completion']}\n" for each in PAIRS),
    "text.txt": TEXT,
}
FORMATS = {"prompt_format": "{q} =>", "completion_format": " {a}", "skip_rows": ["a="]}
CASES = [
    ("tiny", "pairs.jsonl", {}),
    ("tiny", "pairs.jsonl", {"append_eos": False}),
    ("tiny", "table.csv", FORMATS),
    ("tiny", "text.txt", {}),
    ("tiny", "text.txt", {"text_split": "paragraph"}),
    ("tiny", "text.txt", {"text_split": "line"}),
    ("tiny-seq2seq", "pairs.jsonl", {}),
]
# Of all the data, of its held-out part, and of the rest's batches in the first two epochs.
DIGESTS = [
    ("41666c63891c058c", "8bb39d8f9fb42597", "d639f0a775052a03"),
    ("af94d544a13354d0", "b6d09cc0bfd3519e", "40084fee8a4d1b53"),
    ("0d602b4ef85c879e", "c8db0b5453e0aaeb", "b7fd4dab0aec01f0"),
    ("8043e54d29c02d83", "2ec6138c387ef28c", "69d915723d04cae7"),
    ("9daad0b733d678f5", "675e26fd1a0392d5", "e7d384632b9ae2f2"),
    ("420b8e2b312437e6", "a645d981c610ccb3", "dc178458740822f7"),
    ("fec6093d8d36649a", "8d9aa1e3debe52c4", "4a1467ae9ef50e57"),
]


def digests(corpus):
    training, validation = corpus.hold_out(0.1, seed=3)
    batches, total = Batches(training, batch_size=8, sequence_length=20, seed=3), hashlib.sha256()
    for step in range(1, 2 * batches.steps_per_epoch + 1):
        total.update(b"".join(part.tobytes() for part in batches.at(step) if part is not None))
    return tuple(each[:16] for each in (corpus.digest, validation.digest, total.hexdigest()))


@pytest.mark.parametrize(("case", "expected"), list(zip(CASES, DIGESTS)))
def test_digests_and_batches_never_change(prepared, tmp_path, case, expected):
    model, name, flags = case
    (tmp_path / name).write_bytes(FILES[name].encode())
    corpus = prepared(tmp_path / name, 20, tiny.tokenizer(model), tiny.CONFIGS[model], **flags)
    assert digests(corpus) == expected
