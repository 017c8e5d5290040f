import pytest
import torch


@pytest.fixture(scope="session")
def greedy_reference():
    """Maps a Transformers model and prompt ids to its new tokens and their log-probabilities."""

    def generate(model, ids, **options):
        output = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            do_sample=False,
            pad_token_id=model.config.eos_token_id,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        tokens = output.sequences[0, len(ids) :].tolist()
        logprobs = torch.cat(output.logits).log_softmax(1)[range(len(tokens)), tokens]
        return tokens, logprobs.tolist()

    return generate
