"""Controls mezzo's cache of CPU memory.

When a CPU tensor of 64 KiB or more is freed, mezzo keeps its memory for reuse, so that the next
training step need not get it from the operating system again. The cache starts when you first call
`mezzo.initialize` or enter `mezzo.autocast`, and the whole process shares it. It is off while the
process has a limit on its memory, and a forked process does not inherit it.
"""

from mezzo._extension import native as _native

__all__ = ["disable", "release"]


def release() -> None:
    """Gives the cached memory that no tensor uses back to the operating system.

    The cache stays on, and fills again as tensors are freed. Call this after work that needed
    unusually much memory.

    Example:
        evaluate(model, very_large_batch)
        mezzo.allocator.release()
    """
    _native.release_memory()


def disable() -> None:
    """Releases the cached memory, and turns the cache off for the rest of the process.

    Existing tensors stay valid. You may call this before `mezzo.initialize`, so that the cache
    never starts.

    Example:
        mezzo.allocator.disable()
        model, optimizer = mezzo.initialize(model, optimizer)
    """
    _native.disable_allocator()
