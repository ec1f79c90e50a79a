"""The functions that a training script calls."""
