"""The keeper's side of devices, with no process: every state with every transition, and the command set."""

import itertools

import pytest

from controlplane_agents.bootstrap.host import Host
from controlplane_agents.bootstrap.hub import Hub
from controlplane_agents.devices.addresses import Addresses
from controlplane_agents.devices.group import DeviceGroup
from controlplane_schemas.routes import COMMANDS, REPLIES
from controlplane_schemas.validation import validated

# Written out, so that a change to the product's table cannot hide here.
ARROWS = {
    ("IDLE", "INIT DEVICE"): ["INITIALIZING DEVICE"],
    ("INITIALIZING DEVICE", "COMPLETE INIT"): ["INITIALIZED"],
    ("INITIALIZED", "BIND"): ["BINDING", "BOUND"],
    ("BOUND", "CONNECT"): ["CONNECTING", "DEVICE READY"],
    ("DEVICE READY", "INIT TASK"): ["INITIALIZING TASK", "READY"],
    ("READY", "RUN"): ["RUNNING"],
    ("RUNNING", "STOP"): ["READY"],
    ("READY", "RESET TASK"): ["RESETTING TASK", "DEVICE READY"],
    **{(state, "RESET DEVICE"): ["RESETTING DEVICE", "IDLE"] for state in ("INITIALIZED", "BOUND", "DEVICE READY")},
    ("IDLE", "END"): ["EXITING"],
}
TOUR = list(dict.fromkeys(transition for _, transition in ARROWS))
STATES = sorted({state for states in ARROWS.values() for state in states} | {"ERROR"})
SOCKET = {"channel": "c", "index": 0, "type": "pull", "automatic": True, "bind": [], "connect": [], "peers": []}


class Timer:
    def __init__(self, at, action):
        self.at, self.action = at, action

    def cancel(self):
        self.action = lambda: None


class Node:
    bind_host = public_host = "host"

    def __init__(self, count=1):
        self.now, self.timers, self.orders, self.inbox, self.ended, self.ports = 0, [], [], {}, [], set()
        self.hub = Hub(["n"], "n", None, Host(None, None, None, self.later))
        self.group = DeviceGroup(self, Addresses(self.hub, "n", self), self.later)
        self.ids = map(str, itertools.count())
        self.assign(1, range(1, count + 1))

    def assign(self, revision, numbers):
        base = {
            "kind": "python",
            "minimum": None,
            "properties": {},
            "peer_nodes": {},
            "sockets": [{**SOCKET, "link": "c", "options": {}}],
        }
        members = [{**base, "number": number, "path": f"d{number}"} for number in numbers]
        self.group.assign({"revision": revision, "members": members}, OSError)
        for proxy in self.group.proxies.values():
            if proxy.attach(self.orders.append):
                proxy.hear(self.orders.append, {"op": "done"})

    def later(self, seconds, action):
        self.timers.append(Timer(self.now + seconds, action))
        return self.timers[-1]

    def pass_time(self, seconds):
        self.now += seconds
        while due := [timer for timer in self.timers if timer.at <= self.now]:
            self.timers.remove(due[0])
            due[0].action()

    def launch(self, member):
        pass

    def end(self, number):
        self.ended.append(number)

    def reserve(self, key):
        self.ports.add(key)
        return 5000

    def release(self, key):
        self.ports.remove(key)

    def send(self, kind, sender="controller", **fields):
        request = {"type": f"device.{kind}", "id": next(self.ids), "node": "n", "owner": "o", "allocation": 1, **fields}
        replies = self.inbox[request["id"]] = []
        self.group.serve(validated(request, COMMANDS), sender, lambda event: replies.append(validated(event, REPLIES)))
        return replies

    def change(self, transition, operation=None, **fields):
        fields = {"operation": operation or next(self.ids), "hold": 1, "timeout": 9, **fields}
        return self.send("change_state", transition=transition, **fields)

    def finish(self, transition, number=1):
        self.group.proxies[number].hear(self.orders.append, {"op": "finished" if transition == "STOP" else "done"})
        self.pass_time(0.05)

    @property
    def state(self):
        return self.send("check_state")[0]["states"][0]

    def walk_to(self, state):
        for transition in ["ERROR FOUND"] if state == "ERROR" else TOUR:
            if self.state != state:
                self.change(transition)
            if self.state != state:
                self.finish(transition)
        assert self.state == state
        return self

    def lookup(self, name):
        found = []
        self.hub.lookup(name, 0, lambda _, value: found.append(value))
        return found[0]


@pytest.mark.parametrize("transition", [*TOUR, "ERROR FOUND"])
@pytest.mark.parametrize("state", STATES)
def test_each_transition_in_each_state_does_what_the_table_says_or_is_refused(state, transition):
    node = Node().walk_to(state)
    changes = node.send("subscribe", interval=9)
    replies = node.change(transition)
    joins = [states for (_, name), states in ARROWS.items() if name == transition and states[:-1] == [state]]
    fails = transition == "ERROR FOUND" and state not in ("ERROR", "EXITING")
    expected = ["ERROR"] if fails else joins[0][1:] if joins else ARROWS.get((state, transition), [])
    if expected and not fails:
        assert replies == [], "accepted is not reached"
        node.finish(transition)
    node.pass_time(0)
    assert [state for change in changes[1:] for state in change["current"]] == expected
    assert replies[0]["outcomes"] == ["reached" if expected else "refused"]


def test_a_repeat_within_one_operation_does_not_start_a_finished_run_again():
    node = Node().walk_to("READY")
    node.change("RUN", "start")
    node.finish("RUN")
    node.finish("STOP")
    assert (node.change("RUN", "start")[0]["outcomes"], node.state) == (["reached"], "READY")


def test_an_error_just_after_running_fails_the_start():
    node = Node().walk_to("READY")
    replies, proxy = node.change("RUN"), node.group.proxies[1]
    proxy.hear(node.orders.append, {"op": "done"})
    proxy.hear(node.orders.append, {"op": "error", "reason": "no such channel"})
    node.pass_time(0.05)
    assert (replies[0]["outcomes"], replies[0]["reasons"]) == (["failed"], {"1": "no such channel"})


def test_an_exiting_device_waits_a_second_for_the_controller_that_last_drove_it():
    for acknowledged in (True, False):
        node = Node().walk_to("EXITING")
        node.change("RUN", sender="refused")
        for other in ("refused", "stranger"):
            node.send("exiting_received", sender=other)
        node.pass_time(0.9)
        assert node.orders[-1]["do"] == "END"
        node.send("exiting_received") if acknowledged else node.pass_time(0.1)
        assert node.orders[-1]["do"] == "exit"


def test_a_subscription_begins_with_the_present_state_and_ends_by_request_or_by_expiry():
    node = Node()
    expiring, leaving, renewed = (node.send("subscribe", sender=name, interval=1) for name in "abc")
    node.send("unsubscribe", sender="b")
    node.pass_time(2.9)
    renewed = node.send("subscribe", sender="c", interval=1)
    node.pass_time(0.2)
    node.walk_to("INITIALIZING DEVICE")
    assert [[each["current"] for each in seen] for seen in (expiring, leaving, renewed)] == [
        [["IDLE"]],
        [["IDLE"]],
        [["IDLE"], ["INITIALIZING DEVICE"]],
    ]


def test_an_address_is_published_at_bound_and_withdrawn_at_reset_and_its_port_goes_with_its_device():
    node = Node().walk_to("BINDING")
    assert node.lookup("bound:d1 c 0") == b""
    node.finish("BIND")
    assert node.lookup("bound:d1 c 0") == b"tcp://host:5000"
    node.change("RESET DEVICE")
    assert node.lookup("bound:d1 c 0") == b""
    node.assign(2, [])
    assert (node.lookup("reserved:d1 c 0"), node.ports, node.ended) == (b"", set(), [1])


def test_a_removed_device_leaves_every_wait():
    node = Node(2)
    replies = node.change("INIT DEVICE")
    node.assign(2, [1])
    node.finish("INIT DEVICE")
    assert (replies[0]["devices"], replies[0]["outcomes"]) == ([1], ["reached"])


def test_a_replaced_controller_is_refused_and_so_is_a_revision_that_has_not_come():
    node = Node()
    node.send("check_state", epoch=2)
    assert [node.change("INIT DEVICE", **stamp)[0]["code"] for stamp in ({"epoch": 1}, {"revision": 2})] == [
        "deposed",
        "not_ready",
    ]
    assert node.state == "IDLE"


@pytest.mark.parametrize("count", [10, 1000])
def test_ending_takes_two_orders_for_each_device_and_as_many_events_for_any_number(count):
    node = Node(count)
    node.orders.clear()
    node.send("subscribe", interval=9)
    node.change("END")
    for proxy in node.group.proxies.values():
        proxy.hear(node.orders.append, {"op": "done"})
    node.pass_time(0)
    node.send("exiting_received")
    assert (len(node.orders), sum(map(len, node.inbox.values()))) == (2 * count, 4)
