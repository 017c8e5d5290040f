import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Prepares records, or a path, for the built-in model, whose tokens are bytes."""
    from modelling import ModelConfig
    from podtune.data.columns import Formats
    from podtune.data.corpus import prepare
    from podtune.data.records import DataOptions
    from podtune.model_files.source import open_model
    from podtune.settings import EvaluateSettings, resolve

    tiny, folder, numbers = open_model("tiny"), tmp_path_factory.mktemp("data"), itertools.count()

    def run(data, length=16, tokenizer=None, hf_config=None, recorded=None, **flags):
        if isinstance(data, list):
            lines, data = map(json.dumps, data), folder / f"{next(numbers)}.jsonl"
            data.write_text("\n".join(lines))
        tokenizer = tokenizer or tiny.tokenizer
        hf_config = hf_config or {**tiny.hf_config, "vocab_size": len(tokenizer)}
        source = replace(tiny, tokenizer=tokenizer, hf_config=hf_config)
        flags = {"model": "tiny", "data": data, "scratch_dir": folder, **flags}
        settings, config = resolve(EvaluateSettings, **flags), ModelConfig.from_hf(hf_config)
        options, scratch = DataOptions.from_flags(vars(settings)), Path(settings.scratch_dir)
        spec = source.token_spec(config)
        return prepare(settings.data, options, spec, length, scratch, recorded or Formats())

    return run
