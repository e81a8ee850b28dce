"""Keeps memory management from costing more than the work."""

import contextlib
import gc
from collections.abc import Iterator


def tune_heap() -> None:
    # Once glibc has freed a mapped block, it serves all smaller ones from its heap. This doubles the output rate.
    bytes(16 << 20)
    gc.set_threshold(20_000)  # Most garbage goes by its reference count, and a full scan of a long queue is slow.


def release_memory() -> None:
    """After a rare burst. Old cycles could lie there for days, and glibc keeps what has been freed."""
    import ctypes

    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For making much that holds no cycles. The collector would scan it again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def promote_survivors() -> None:
    """Moves all that exists to the oldest generation, unscanned."""
    gc.freeze()
    gc.unfreeze()
