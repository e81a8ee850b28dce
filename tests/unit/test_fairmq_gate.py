import os

import pytest

from controlplane_agents.devices.fairmq.gate import Gate


def test_a_write_that_is_only_looked_at_keeps_out_the_next():
    gate = Gate()
    os.set_blocking(gate.writer, False)
    os.write(gate.writer, b"one\n")
    assert gate.peek() == gate.peek() == b"one\n"
    with pytest.raises(BlockingIOError):
        os.write(gate.writer, b"two\n")
    gate.widen()
    os.write(gate.writer, b"two\n")
    os.close(gate.writer)
    assert [gate.take(), gate.take(), gate.peek()] == [b"one\n", b"two\n", b""]
    gate.close()
