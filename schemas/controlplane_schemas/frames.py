"""The format of spooled output: a header that names the writer, then the bytes of one write."""

import struct

HEADER = struct.Struct("!IIBI")  # step, rank, stream, length
STDOUT = 1
STDERR = 2
STREAM_NAMES = {
    **dict.fromkeys(("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"), STDOUT),
    **dict.fromkeys(("/dev/stderr", "/dev/fd/2", "/proc/self/fd/2"), STDERR),
}
"""As output files, these mean the job's own streams. Opened, they would be the keeper's."""


def split_frames(buffer: bytes) -> tuple[list[tuple[int, int, int, bytes]], bytes]:
    """The whole frames in `buffer` as (step, rank, stream, data), and the bytes left over."""
    frames = []
    start = 0
    while start + HEADER.size <= len(buffer):
        step, rank, stream, length = HEADER.unpack_from(buffer, start)
        end = start + HEADER.size + length
        if end > len(buffer):
            break
        frames.append((step, rank, stream, buffer[start + HEADER.size : end]))
        start = end
    return frames, buffer[start:]
