"""DPO's loss, as the weight that it gives to each token's cross-entropy."""

from typing import NamedTuple, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

#: A smaller margin is a tie, as all are at the start but for rounding.
TIE = 1e-4


class Preference(NamedTuple):
    beta: float
    pairs_per_row: int  # At most.

    def weigh(self, losses: Tensor, segments: Tensor, reference: Tensor) -> Tuple[Tensor, Tensor]:
        """Return the pairs' summed loss, margin and wins, and that loss's derivative by `losses`.

        Pair k of a row has the segments 2k + 1, which is chosen, and 2k + 2. For each row and k,
        `reference` has the chosen answer's log-probability less the rejected one's.
        """
        rows, length = segments.shape
        by_token, numbers = segments.reshape((rows, 1, length)), np.arange(self.pairs_per_row)
        is_chosen, is_rejected = (
            _as_float(ops.equal(by_token, popxl.constant(2 * numbers[:, None] + side)))
            for side in (1, 2)
        )
        signs, is_real = is_chosen - is_rejected, ops.max(is_chosen, axis=2)
        own = -ops.sum(signs * losses.reshape(by_token.shape), axis=2)
        margins = (own - reference) * self.beta
        tail = ops.log(
            ops.exp(-ops.abs(margins)) + 1
        )  # No exponent is positive, so none overflows.
        figures = (
            ops.relu(-margins) + tail,
            margins,
            _as_float(ops.greater(margins, popxl.constant(TIE))),
        )
        sums = ops.concat([ops.sum(figure * is_real).reshape((1,)) for figure in figures])
        slopes = ops.exp(-(ops.relu(margins) + tail)) * self.beta
        return sums, ops.sum(signs * slopes.reshape((rows, -1, 1)), axis=1).reshape(losses.shape)


def _as_float(condition: Tensor) -> Tensor:
    return ops.cast(condition, popxl.float32)
