"""The manager refuses a hopeless topology from its declarations."""

import pytest

from controlplane.manager.ledger import Refusal
from controlplane.manager.topologies import _lay_out
from controlplane.topology import expand
from controlplane.topology.files import load

DEVICE = '[devices.a]\ncommand = "prog"\n'


@pytest.mark.parametrize(
    ("text", "overcommit", "words"),
    [
        ("count = 13", False, "it needs 13 CPUs, and 12 are available on 3 nodes"),
        ("count = 98000", True, "it has 98,000 devices for 3 nodes, and a node takes 4,096"),
        ('count = 9000\nnode = "nope"', True, "a_0 needs a node named nope, and none is available"),
        ('count = 5000\nnode = "n1"', True, "5,000 devices for 1 nodes named n1"),
        ('count = 5\nnode = "n1"', False, "it needs 5 CPUs, and 4 are available on 1 nodes named n1"),
        ("count = 9000\nper_node = 2", True, "at most 2 of its kind on each"),
        ("cpus = 5", False, "a needs 5 CPUs on one of 3 nodes; the most left is 4"),
        ('count = 5000\n[collections.c]\ndevices = ["a"]', True, "has 5,000 devices, and a node takes 4,096"),
        ('count = 900\nchannels.x = {type = "pub", method = "bind", count = 1000}', True, "takes at least 33,000,000"),
    ],
)
def test_no_instance_is_made_of_a_topology_that_cannot_fit(tmp_path, monkeypatch, text, overcommit, words):
    (tmp_path / "t.toml").write_text(DEVICE + text)
    design = {"definition": load(str(tmp_path / "t.toml")).definition, "matches": {"nope": "", "n1": "n1"}}
    empty = {"design": design, "overcommit": overcommit, "numbers": {}, "nodes": {}, "next_number": 1}
    monkeypatch.setattr(expand, "_instances", lambda *_: pytest.fail("it was expanded"))
    with pytest.raises(Refusal, match=words):
        _lay_out(design, dict.fromkeys(("n1", "n2", "n3"), 4), empty)
