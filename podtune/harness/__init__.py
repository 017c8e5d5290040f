"""Run the tasks of lm-evaluation-harness on a `Job`. Its modules need the `harness` extra."""
