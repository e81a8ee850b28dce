"""Messages that no receiver may accept, by the error code that each must get."""

BAD_MESSAGES = {
    "malformed": b'{"v": 1, "events": [',
    "version": b'{"v": 2, "events": []}',
    "unknown_event": b'{"v": 1, "events": [{"type": "job.teleport", "id": "a"}]}',
    "invalid": b'{"v": 1, "events": [{"type": "job.submit", "id": "a", "spec": {"programs": []}}]}',
    "misrouted": b'{"v": 1, "events": [{"type": "node.resync", "id": "a", "cluster": "c", "epoch": 9}]}',
    "too_large": b'{"v": 1, "events": [], "padding": "' + b"x" * 4_000_000 + b'"}',
}
