"""Rules for tests that have no model."""

import numpy as np
import tiny_models

from podtune.generation.defaults import Decoding
from podtune.generation.rules import Limits, Rules
from podtune.generation.text import Speller

BYTES = tiny_models.tokenizer()


def rules(prompt, eos=(), undecodable=(), max_positions=10**6, tokenizer=BYTES, **options):
    decoding = Decoding(**{"max_new_tokens": 10**6, **options})
    limits = Limits(max_positions, eos, np.array(undecodable, int))
    return Rules(list(prompt), decoding, limits, Speller(tokenizer, decoding.stop))
