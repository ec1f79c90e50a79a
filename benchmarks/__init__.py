"""Run each from the repository's root, as in `python -m benchmarks.train.optimizer_step`."""
