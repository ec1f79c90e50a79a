"""Runs as one op what torch or a model spells out as several."""
