"""A program in the style of Graphcore's GPT-J, at tp 2 x dp 2, against Transformers."""

import numpy as np
import popxl_addons as addons
import pytest
import tiny_models
import torch
from addons_gptj_layers import DP, MICRO_BATCH, SEQUENCE, TP, host_weights
from addons_gptj_training import ACCUMULATION, ADAM, DEVICE_ITERATIONS, MAX_NORM, training_session
from popxl_addons.layers import Embedding

pytestmark = pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")

VOCABULARY = 72  # The embedding's shards have 48 rows, and the head's 36.
RATES = np.float32([[2e-3, 4e-3], [3e-3, 1e-3]])  # by run and device iteration
SEQUENCES = ACCUMULATION * DP * MICRO_BATCH
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(*RATES.shape, SEQUENCES, SEQUENCE + 1))


@pytest.fixture(scope="module")
def reference():
    """The config, the first and last weights, and each step's loss and gradient norm."""
    model = tiny_models.build("gptj", vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    first, figures = host_weights(model), []
    optimiser = torch.optim.AdamW(model.parameters(), **ADAM)
    for tokens, rate in zip(torch.from_numpy(TOKENS).flatten(0, 1), RATES.flat):
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        assert norm > MAX_NORM
        optimiser.param_groups[0]["lr"] = float(rate)
        optimiser.step()
        figures.append((loss.item(), norm.item()))
    return model.config, first, host_weights(model), figures


def train(session, tokens, rates):
    """One run's loss and gradient norm for each step."""

    def shifted(ids, offsets):
        micro_batches = ids.reshape(-1, MICRO_BATCH * SEQUENCE)
        return addons.tensor_parallel_input(micro_batches, TP, TP * DP, lambda x, k: x - offsets[k])

    lr = np.zeros(session._full_input_shape(()), np.float32)
    lr[:DEVICE_ITERATIONS] = rates[:, None]
    words = shifted(tokens[..., :-1], Embedding.get_offsets(VOCABULARY, TP))
    labels = shifted(tokens[..., 1:], np.arange(TP) * (VOCABULARY // TP))
    results = session.run(dict(zip(session.inputs, (words, labels, lr))))
    losses = results[session.outputs.loss].reshape(DEVICE_ITERATIONS, -1).mean(1)
    return list(zip(losses, results[session.outputs.norm][:DEVICE_ITERATIONS, 0]))


def test_training_follows_transformers_across_a_checkpoint(device, reference, tmp_path):
    config, first, last, expected = reference
    with training_session(config, device) as session:
        session.write_variables_data({session.state.weights[key]: w for key, w in first.items()})
        figures = train(session, TOKENS[0], RATES[0])
        session.save_checkpoint(tmp_path)
    with training_session(config, device) as session:
        session.load_checkpoint(tmp_path, report_missing="error")
        figures += train(session, TOKENS[1], RATES[1])
        trained = session.get_named_tensors_data().weights.to_dict()

    np.testing.assert_allclose(figures, expected, rtol=1e-5)
    assert trained.keys() == last.keys() and session.session_state == {"steps": 2}
    for key, weight in last.items():
        np.testing.assert_allclose(trained[key], weight, rtol=0, atol=2e-5, err_msg=key)
