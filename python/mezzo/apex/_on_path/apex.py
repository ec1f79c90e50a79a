"""What `import apex` finds after `mezzo.apex.install()`. It puts `mezzo.apex` in its own place."""

from mezzo.apex import _aliases

_aliases.register()
