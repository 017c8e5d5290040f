"""Comparing a model, as it is split and run here, with Transformers in float32."""
