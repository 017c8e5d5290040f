"""Find out whether a T5's head is its embedding, which Transformers 5 leaves to the weights."""

from typing import Any, Dict, Optional

import torch

from modelling.families.t5 import SCALED, TABLES, TIED
from podtune.model_files.repository import Repository
from podtune.model_files.tensor_files import has_weights, open_tensor_files
from podtune.model_files.weights import LM_HEAD


def with_stored_tie(hf_config: Dict[str, Any], repository: Optional[Repository]) -> Dict[str, Any]:
    """Return the config, and for a T5 note in it whether the files hold one table or two."""
    if hf_config.get("model_type") != "t5" or repository is None:
        return hf_config
    # An older config knows, so a download can wait until the rest of the job has been checked.
    is_in_doubt = SCALED in hf_config or repository.is_folder
    is_untied = hf_config.get("tie_word_embeddings") is False and SCALED not in hf_config
    if is_untied or not is_in_doubt or not has_weights(repository):
        return hf_config
    files = {name: file for file in open_tensor_files(repository) for name in file.shapes}
    names = [name for name in (LM_HEAD, *TABLES) if name in files]
    if LM_HEAD not in names or len(names) == 1:
        return {**hf_config, TIED: True}
    head, table = (files[name].read(name) for name in names[:2])
    return {**hf_config, TIED: torch.equal(head, table.to(head.dtype))}
