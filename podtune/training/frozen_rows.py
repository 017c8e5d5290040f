"""Warn of added tokens that the model may never have seen, and that LoRA would not learn."""

from typing import List, Set

import numpy as np

from podtune.console import warn
from podtune.data.corpus import Corpus
from podtune.job import Job
from podtune.model_files.new_rows import mean_row, sampled_rows, table_names
from podtune.model_files.new_tokens import as_flags, list_tokens

_SAMPLED_EXAMPLES = 10_000
#: A row is blank if it is this near to zero or to the mean, as a share of the usual distance.
_NEAR_START = 0.25
#: Or this near to a neighbour. SmolLM2's chat markers are 0.03 apart, and 0.2 once it is tuned.
_NEAR_NEIGHBOUR = 0.1


def warn_of_frozen_rows(job: Job, data: Corpus) -> None:
    frozen = _frozen_added_tokens(job, data)
    if not frozen:
        return
    tokenizer, template = job.source.tokenizer, str(job.source.tokenizer.chat_template or "")
    blank, ordinary = _blank(job, frozen), _last_ordinary_token(job)
    usual = {*job.source.eos_token_ids, tokenizer.bos_token_id, tokenizer.unk_token_id}
    texts = {token: text for text, token in tokenizer.get_added_vocab().items()}
    # Rows that were appended with random values look like any others.
    late = [t for t in frozen if t > ordinary and t not in usual and texts[t] not in template]
    if doubtful := sorted({*blank, *late}):
        state = "look" if len(blank) == len(doubtful) else "may be"
        warn(
            f"The data has added tokens whose rows {state} untrained, and LoRA leaves those "
            f"frozen: {list_tokens(tokenizer, doubtful)}. To train them, give "
            f"{as_flags([texts[token] for token in doubtful])}"
        )


def _frozen_added_tokens(job: Job, data: Corpus) -> List[int]:
    config, added = job.config, job.source.tokenizer.get_added_vocab()
    if config.lora is None or all(map(config.trains, config.tables)):
        return []
    frozen = {token for text, token in added.items() if text.strip()} - set(config.lora.tokens)
    used = np.zeros(config.vocab_size, bool)
    for index in range(0, len(data), -(-len(data) // _SAMPLED_EXAMPLES)):
        example = data[index]
        used[example.tokens] = used[example.labels[example.mask]] = True
        if example.source is not None:
            used[example.source] = True
    return sorted(frozen.intersection(np.flatnonzero(used).tolist()))


def _last_ordinary_token(job: Job) -> int:
    return max(job.source.vocabulary - job.source.tokenizer.added_tokens_decoder.keys())


def _blank(job: Job, tokens: List[int]) -> Set[int]:
    """Return the tokens whose row in a frozen table is near zero, the mean, or a neighbour's."""
    blank, weights = set(), job.open_weights()
    for name, owner in table_names(job.config).items():
        if job.config.trains(owner):
            continue
        table = weights.read(name)
        mean = mean_row(table)
        usual = (sampled_rows(table) - mean).norm(dim=1).median()
        for token in tokens:
            row = table[token].double()
            is_unmoved = min(row.norm(), (row - mean).norm()) < _NEAR_START * usual
            # Tokens that a model never saw were all pushed the same way.
            beside = table[[n for n in (token - 1, token + 1) if n in range(len(table))]]
            if is_unmoved or (beside - row).norm(dim=1).min() < _NEAR_NEIGHBOUR * usual:
                blank.add(token)
    return blank
