"""What a region needs around the ops that it casts: scopes, outputs and recomputation."""
