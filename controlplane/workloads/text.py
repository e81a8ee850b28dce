"""The text of a file that may be gzipped, within limits."""

import gzip
import io
import json
import zlib

from controlplane.workloads.faults import fault
from controlplane_schemas.limits import MIB

MAX_BYTES = 256 * MIB
MAX_LINES = 5_000_000
_GZIP = b"\x1f\x8b"


def read_bytes(path: str, limit: int = MAX_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:
            return _at_most(file, limit, path)
    except OSError as error:
        raise fault(path, f"cannot read it: {error.strerror}") from None


def _at_most(file: io.BufferedIOBase, limit: int, source: str) -> bytes:
    data = file.read(limit + 1)
    if len(data) > limit:
        raise fault(source, f"it holds more than the limit of {limit / MIB:.4g} MiB")
    return data


def text_of(data: bytes, source: str) -> str:
    """Bytes that are not text become U+FFFD, which does no harm in a comment."""
    if data.startswith(_GZIP):
        try:
            data = _at_most(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_BYTES, source)
        except (OSError, EOFError, zlib.error) as error:
            raise fault(source, f"the gzip data is damaged: {error}") from None
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise fault(source, "it has NUL bytes, so it is neither text nor gzipped text")
    return text


def lines_of(text: str, source: str) -> list[str]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise fault(source, f"it has more than the limit of {MAX_LINES:,} lines")
    return text.split("\n")
