"""Takes over an optimizer's step and its checkpoint."""
