"""An embedding split by vocabulary."""

import popxl
from popxl import Tensor, ops

from .group import Replicas
from .module import TPModule
from .parameter import InitMethod, Parameter, Split, xavier_normal


def vocabulary_table(
    vocab_size: int,
    hidden_size: int,
    shards: int,
    multiple: int = 1,
    init: InitMethod = xavier_normal,
) -> Parameter:
    """Embeddings and heads are declared alike, so that they pad alike and can be tied."""
    return Parameter((vocab_size, hidden_size), Split(0, shards, multiple), init)


class VocabParallelEmbedding(TPModule):
    """Takes ordinary token ids, and gives their vectors on every shard."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        replica_grouping: Replicas,
        *,
        dtype: popxl.dtype = popxl.float32,
        pad_to_multiple: int = 1,
        init_method: InitMethod = xavier_normal,
    ) -> None:
        super().__init__(replica_grouping)
        self._dtype = dtype
        self.declare(
            "weight",
            vocabulary_table(
                num_embeddings, embedding_dim, self.group.size, pad_to_multiple, init_method
            ),
        )

    def build(self, ids: Tensor) -> Tensor:
        weight = self.parameter("weight", self._dtype)
        own_ids = ops.cast(ids, popxl.int32) - self.group.shard_index() * weight.shape[0]
        return self.group.close(ops.gather(weight, own_ids, zero_OOR=True))
