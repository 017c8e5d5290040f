"""The cross-entropy of logits that are split by class."""

from .cross_entropy_sharded_loss import cross_entropy_sharded_loss
