"""Fine-tuning: the loop, its checkpoints and its folder."""
