"""A model's weights and their fp32 masters."""
