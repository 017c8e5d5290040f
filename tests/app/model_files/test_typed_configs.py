"""Configs as people type them."""

import json

import pytest
import tiny_models

from podtune.model_files.source import open_model


@pytest.mark.parametrize("given", ["51", ["51"], [tiny_models.EOS, "51"]])
def test_an_end_token_in_quotes_counts(copy_model, given):
    folder = copy_model()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": given}))
    assert open_model(str(folder)).eos_token_ids == [tiny_models.EOS, 51]
