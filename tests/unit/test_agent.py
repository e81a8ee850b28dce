"""The agent's core, fed with events."""

import itertools

import pytest

from controlplane_agents.agent.core import AgentCore
from controlplane_agents.agent.network import LOCAL_ONLY
from controlplane_agents.agent.spec import Hardware, NodeSpec
from controlplane_agents.runtime import log
from controlplane_schemas.routes import ROUTES
from controlplane_schemas.validation import validated
from controlplane_schemas.wire import InvalidEvent

TRUST = {"manager": "head", "admins": [], "gateways": []}
SPEC = {"programs": [{"argv": ["true"], "tasks": 1}], "cwd": "/"}


class Node:
    def __init__(self, hellos=()):
        self.published, self.to_keepers, self.saved, self.logged = [], [], [], []
        tokens = map("t{}".format, itertools.count())
        self.core = AgentCore(
            NodeSpec("n1", Hardware(4, 2048, ["3", "5"], ["fast"]), LOCAL_ONLY),
            {"incarnation": "first", "cluster": "c", "epoch": 0, "trust": TRUST},
            self,
            tokens.__next__,
        )
        for hello in hellos:
            self.core.keeper_hello("alice", {"held": [], "reports": [], "crashed": False, **hello}, [])
        self.core.connect()
        self.welcome()

    def publish(self, event, *keys):
        self.published.append(validated(event, ROUTES[event["type"]].exchange))

    def to_keeper(self, owner, event, **header):
        self.to_keepers.append((owner, event))

    def why_unserved(self, owner):
        return None

    def save(self, identity):
        self.saved.append(identity)

    def log(self, level, event, **details):
        self.logged.append(event)

    @property
    def hellos(self):
        return [event for event in self.published if event["type"] == "node.hello"]

    @property
    def launched(self):
        return [launch["id"] for _, event in self.to_keepers for launch in event.get("work", {}).get("launches", ())]

    def tell(self, kind, account="head", **fields):
        stamp = {"cluster": "c", "epoch": 5, "session": self.hellos[-1]["session"]}
        self.core.from_manager(account, {"type": kind, **stamp, **fields})

    def welcome(self, **fields):
        self.tell("node.welcome", trust=TRUST, **fields)

    def order(self, seq, launch, owner="alice", **fields):
        launches = [{"id": launch, "allocation": launch, "slot": launch, "nodes": ["n1"], "counts": [1]}]
        self.tell(
            "node.orders", seq=seq, work={"job": 1, "owner": owner, "spec": dict(SPEC), "launches": launches}, **fields
        )


def test_a_repeated_order_or_launch_starts_nothing_twice():
    node = Node()
    node.order(1, 10)
    node.order(1, 10)
    node.order(2, 10)
    assert node.launched == [10]


def test_a_gap_in_the_orders_starts_a_new_session_with_the_whole_inventory():
    node = Node()
    node.order(1, 10)
    node.order(3, 12)
    assert (node.launched, [hello["held"] for hello in node.hellos]) == ([10], [[], [10]])


def test_orders_of_an_older_epoch_or_session_are_ignored():
    node = Node()
    node.order(1, 10)
    node.order(2, 11, epoch=4)
    node.order(2, 12, session="stale")
    assert node.launched == [10]


def test_orders_from_another_account_are_refused():
    node = Node()
    with pytest.raises(InvalidEvent, match="takes orders from 'head'"):
        node.order(1, 10, account="mallory")
    assert node.launched == []


def test_a_node_that_holds_tasks_joins_no_other_cluster():
    node = Node([{"held": [10]}])
    node.to_keepers.clear()
    node.tell("node.resync", cluster="other")
    node.welcome(cluster="other")
    assert (node.core.joined, node.hellos[-1]["cluster"], node.to_keepers) == (False, "c", [])


def test_an_unanswered_hello_is_repeated_ever_more_slowly():
    node = Node()
    node.core.connect()
    before = len(node.hellos)
    for second in range(1, 16):
        node.core.tick(second)
    assert len(node.hellos) - before == 4


def test_an_outcome_is_held_until_the_manager_says_to_forget_it():
    node, ended = Node(), {"launch": 10, "state": "ended", "exit_codes": [0]}
    node.order(1, 10)
    node.tell("node.orders", seq=2, forget=[10])
    node.core.from_keeper("alice", {"type": "keeper.report", "reports": [ended]}, [])
    node.core.connect()
    assert node.hellos[-1]["reports"] == [ended]
    node.welcome()
    node.tell("node.orders", seq=1, forget=[10])
    assert (node.core.holdings.owners, node.to_keepers[-1][1]["forget"]) == ({}, [10])


def test_a_keeper_cannot_speak_for_another_users_launch():
    node = Node()
    node.order(1, 10)
    before = len(node.published)
    node.core.from_keeper("bob", {"type": "keeper.report", "reports": [{"launch": 10, "state": "ended"}]}, [])
    node.core.from_keeper("bob", {"type": "fence.done", "launch": 10}, ["n2"])
    node.core.flush()
    assert node.published[before:] == []


def test_a_crash_that_nobody_saw_makes_a_new_incarnation_before_the_hello():
    node = Node([{"crashed": True}])
    assert node.hellos[0]["incarnation"] == node.saved[0]["incarnation"] != "first"


def test_traffic_is_taken_only_from_its_node_and_kept_if_it_comes_early():
    node, part = Node(), {"type": "fence.part", "cluster": "c", "launch": 10, "node": "n2", "data": b""}
    with pytest.raises(InvalidEvent, match="may not speak for node n2"):
        node.core.from_peer("node.n3", part)
    node.core.from_peer("node.n2", part)
    node.order(1, 10)
    assert node.to_keepers[1:] == [("alice", part)]


def test_a_leaving_agent_recalls_what_it_holds_and_what_still_arrives():
    node = Node()
    node.order(1, 10)
    node.core.leave()
    node.order(2, 11)
    assert node.published[-1]["leaving"]
    assert node.to_keepers[1][1]["directives"] == [{"launch": 10, "recall": True}]
    assert node.to_keepers[2][1]["work"]["launches"][0]["directive"]["recall"]


def test_the_hello_says_what_the_node_has():
    hello = Node().hellos[0]
    assert [hello[name] for name in ("cpus", "memory_mib", "gpus", "labels")] == [4, 2048, 2, ["fast"]]


def test_busy_keepers_get_a_pulse_only_from_the_manager_and_once_a_second():
    node = Node([{"held": [10]}])
    for seq in range(1, 9):
        node.core.tick(seq / 4)
        node.tell("node.orders", seq=seq, heard=seq / 10)
    node.core.tick(60)
    node.tell("node.orders", seq=9, epoch=4, heard=60.0)
    node.tell("node.resync")
    assert [event["heard"] for _, event in node.to_keepers] == [0.1, 0.5]


def test_a_reservation_is_logged_when_it_changes():
    node, reserved = Node(), {"name": "demo", "users": ["alice"]}
    for seq, fields in enumerate([{"reservation": reserved}, {}, {"reservation": reserved}, {"reservation": None}], 1):
        node.tell("node.orders", seq=seq, **fields)
    assert node.logged == ["joined", "reserved", "unreserved"]


def test_the_log_level_is_set_and_reported_unless_it_is_info():
    node = Node()
    node.tell("node.orders", seq=1, log_level="debug")
    while_set = log.level_of("agent"), node.published[-1].get("log_level")
    node.tell("node.orders", seq=2, log_level="info")
    assert (while_set, node.published[-1].get("log_level")) == (("debug", "debug"), None)
