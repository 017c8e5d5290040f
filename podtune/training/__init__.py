"""Fine-tuning: the plan of a run, its loop, its checkpoints and its folder."""
