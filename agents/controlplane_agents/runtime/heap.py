"""Keeps memory management from costing more than the work."""

import contextlib
import gc
from collections.abc import Iterator


def keep_large_blocks() -> None:
    """Once glibc has freed a mapped block, it serves all smaller ones from its heap. This doubles the output rate."""
    bytes(16 << 20)


def release_memory() -> None:
    """After a rare burst. Old cycles could lie there for days, and glibc keeps what has been freed."""
    import ctypes

    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For building much that stays. The collector would scan it again and again, and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # With the next line, this moves it all to the oldest generation unscanned.
        gc.unfreeze()
        gc.enable()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For making much that holds no cycles. Looking for some takes a third of a topology's expansion."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
