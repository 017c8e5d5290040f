"""Layer normalisation of features that are split over replicas."""

from .layer_norm_distributed import layer_norm_distributed
