"""What `mezzo.hf` and `mezzo.lightning` have in common."""
