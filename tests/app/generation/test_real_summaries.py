"""The real bart-large-cnn beside Transformers, with the beam search of its generation config."""

import pytest
import transformers

import podtune

pytestmark = pytest.mark.slow

# Model-written, about places and events that are invented.
ARTICLES = [
    "The town council voted on Tuesday to reopen the harbour footbridge, which has been closed "
    "since a storm damaged its supports two winters ago. Repairs will cost 1.4 million pounds and "
    "should be finished by next autumn. Shop owners on the east bank say that their takings have "
    "fallen by a third since the closure, because visitors now face a two-mile detour. Some "
    "councillors argued that the money should go to the leaking school roof instead, but the plan "
    "passed by nine votes to four. A free ferry will run at weekends until the work is done.",
    "Researchers have found that a colony of bees kept on a library roof made twice as much honey "
    "as hives in the fields nearby. The team weighed forty hives every week for three summers. "
    "They believe that gardens and parks offer flowers for more of the year than farmland does, "
    "where a single crop blooms for a few weeks and is then gone. The study warns that too many "
    "city hives could leave wild bees short of food.",
]


@pytest.fixture(scope="module")
def name(downloaded):
    return downloaded("facebook/bart-large-cnn")


@pytest.fixture(scope="module")
def expected(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert model.generation_config.num_beams == 4
    outputs = model.generate(**tokenizer(ARTICLES, padding=True, return_tensors="pt"))
    rows = [[t for t in row if t != tokenizer.pad_token_id] for row in outputs[:, 1:].tolist()]
    return [(ids, tokenizer.decode(ids, skip_special_tokens=True)) for ids in rows]


@pytest.mark.parametrize("tp", [1, 2])
def test_summaries_equal_transformers_alone_or_batched(name, expected, tp):
    with podtune.load(name, tp=tp, batch_size=2, device="cpu", precision="float32") as model:
        for batch_size in (1, 2):
            results = model.generate(ARTICLES, batch_size=batch_size)
            assert [(result.token_ids, result.text) for result in results] == expected
        with pytest.raises(podtune.InputError, match="holds <mask>"):
            model.generate(
                "A <mask> day"
            )  # The tokenizer has it, but this model has no row for it.
