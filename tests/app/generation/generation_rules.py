"""Rules for tests that have no model."""

import numpy as np
import tiny_models

from podtune.generation.rules import Decoding, Limits, Rules
from podtune.generation.text import Detokenizer

BYTES = tiny_models.tokenizer()


def rules(prompt, eos=(), undecodable=(), capacity=10**6, tokenizer=BYTES, **options):
    decoding = Decoding(**{"max_new_tokens": 10**6, **options})
    limits = Limits(capacity, eos, np.array(undecodable, int))
    return Rules(list(prompt), decoding, limits, Detokenizer(tokenizer, decoding.stop))
