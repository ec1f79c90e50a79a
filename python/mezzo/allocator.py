"""Control over the cache of CPU memory.

From the first `initialize` or region on, the memory of large CPU tensors is kept for reuse when
they are freed. The cache is shared by the whole process.
"""

from mezzo._extension import native as _native

__all__ = ["disable", "release"]


def release() -> None:
    """Gives the memory that no tensor uses back to the system. The cache then fills again."""
    _native.release_memory()


def disable() -> None:
    """Releases the cache and turns it off for the rest of the process. Tensors stay valid."""
    _native.disable_allocator()
