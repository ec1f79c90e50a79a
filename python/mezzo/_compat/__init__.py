"""The border with torch's internals."""
