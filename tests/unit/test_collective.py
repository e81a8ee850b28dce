"""Fences and letters over a network that loses, repeats and reorders messages, and has dead nodes."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane_agents.collective.courier import Courier
from controlplane_agents.collective.fence import FenceError, Fences
from controlplane_agents.collective.gather import Gather
from controlplane_agents.collective.routing import DeBruijn, Direct

ROUTINGS = st.sampled_from([Direct, DeBruijn])


class Network:
    def __init__(self, seed=0, loss=0.0, dead=()):
        self.chance, self.loss, self.dead = random.Random(seed), loss, set(dead)
        self.in_flight, self.handled = [], Counter()

    def post(self, sender, messages):
        for event, receivers in messages:
            for receiver in receivers:
                copies = self.chance.choices((0, 1, 2), (self.loss, 1, self.loss))[0]
                self.in_flight += [(sender, receiver, event)] * copies * (receiver not in self.dead)

    def deliveries(self):
        while self.in_flight:
            at = self.chance.randrange(len(self.in_flight))
            self.in_flight[at], self.in_flight[-1] = self.in_flight[-1], self.in_flight[at]
            self.handled[self.in_flight[-1][1]] += 1
            yield self.in_flight.pop()


def run_fences(network, size, routing, rounds=1, members=None, patience=200):
    """Each living member enters each round as soon as it has left the last."""
    group = members or range(size)
    fences = {at: Fences(size, at, routing).get("f", members) for at in group if at not in network.dead}
    results = {at: [] for at in fences}

    def go_on(at):
        while fences[at].result is not None or not (fences[at].waiting or len(results[at]) == rounds):
            if fences[at].result is None:
                network.post(at, fences[at].enter(b"%d/%d" % (at, len(results[at]))))
            else:
                results[at].append(fences[at].result)
                fences[at].result = None

    for at in fences:
        go_on(at)
    for _ in range(patience):
        for _, at, event in network.deliveries():
            network.post(at, (fences[at].take_part if "repeat" in event else fences[at].take_done)(event) or ())
            go_on(at)
        for at, fence in fences.items():
            network.post(at, fence.repeat())
    return fences, results


def test_a_gather_takes_each_members_first_answer_and_names_the_missing():
    gather = Gather("abc")
    assert [gather.add(*each) for each in (("a", 1), ("a", 2), ("z", 3), ("c", 4))] == [True, False, False, True]
    assert (gather.answers, gather.missing, gather.complete) == ({"a": 1, "c": 4}, ["b"], False)


@given(st.integers(1, 40), ROUTINGS, st.sampled_from([0, 0.3]), st.integers(0, 999))
def test_every_node_gets_every_piece_of_every_round_whatever_is_lost(size, routing, loss, seed):
    _, results = run_fences(Network(seed, loss), size, routing, rounds=3)
    expected = [[b"%d/%d" % (at, turn) for at in range(size)] for turn in range(3)]
    assert all(found == expected for found in results.values())


def test_a_fence_among_some_nodes_leaves_the_others_out():
    network = Network()
    _, results = run_fences(network, 9, DeBruijn, members=[2, 5, 6, 8])
    assert (results[8], set(network.handled)) == ([[b"2/0", b"5/0", b"6/0", b"8/0"]], {2, 5, 6, 8})


@pytest.mark.parametrize("size", [16, 100, 256, 4096])
def test_with_relays_dead_the_root_hears_all_the_living_and_names_the_missing(size):
    dead = [1, DeBruijn(size).children(2)[0]]
    fences, results = run_fences(Network(dead=dead), size, DeBruijn, patience=2)
    assert (fences[0].missing, results[0]) == (dead, [])


def test_the_overlay_bounds_what_the_busiest_node_handles():
    networks = {routing: Network() for routing in (Direct, DeBruijn)}
    for routing, network in networks.items():
        run_fences(network, 256, routing)
    assert [max(network.handled.values()) for network in networks.values()] == [255, 17]


def test_a_fence_that_is_too_large_for_a_message_is_refused():
    with pytest.raises(FenceError, match="the limit is 12,582,912"):
        Fences(2, 1, Direct).get("f", None).enter(bytes(13 << 20))


def run_letters(network, size, routing, pairs, patience=200):
    couriers = [Courier(at, routing(size)) for at in range(size)]
    read = []
    for number, (source, target) in enumerate(pairs):
        network.post(source, [couriers[source].send(target, {"type": "rank.message", "number": number})])
    for _ in range(patience):
        for sender, at, event in network.deliveries():
            if event["type"] == "letter.receipt":
                couriers[at].take_receipt(sender, event["seq"])
            else:
                letters, onward = couriers[at].take_letter(event)
                read += [(letter["source"], at, letter["number"]) for letter in letters]
                network.post(at, onward)
        for at, courier in enumerate(couriers):
            network.post(at, courier.repeat())
    return couriers, read


@given(st.integers(2, 20), ROUTINGS, st.sampled_from([0, 0.3]), st.integers(0, 999))
def test_letters_arrive_once_and_in_order_whatever_is_lost(size, routing, loss, seed):
    chance = random.Random(seed)
    pairs = [chance.sample(range(size), 2) for _ in range(5)] * 8
    couriers, read = run_letters(Network(seed, loss), size, routing, pairs, patience=60)
    assert sorted(read, key=lambda each: each[:2]) == sorted((*pair, number) for number, pair in enumerate(pairs))
    assert not any(courier.unconfirmed_bytes for courier in couriers)


def test_a_node_that_has_lost_its_route_goes_direct():
    relay = DeBruijn(64).next_hop(5, 40)
    couriers, read = run_letters(Network(dead=[relay]), 64, DeBruijn, [(5, 40)], patience=3)
    assert relay != 40
    assert (read, couriers[5].routing.next_hop(5, 40)) == ([(5, 40, 0)], 40)


def test_a_letter_that_has_used_up_its_hops_is_dropped():
    assert Courier(1, DeBruijn(8)).take_letter({"source": 0, "target": 7, "seq": 0, "hops": 1}) == ([], [])
