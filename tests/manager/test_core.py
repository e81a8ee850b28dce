"""Jobs, arrays, sessions and queries."""

import gc
import random
import signal
from collections import Counter

import pytest

from controlplane.manager.model import Job
from controlplane_agents.runtime.heap import collector_paused
from controlplane_schemas import causes
from controlplane_schemas.timing import HOLD_SECONDS
from support.manager import (
    FAILURE,
    SHORT,
    announced,
    assert_idle,
    node_states,
    outcome,
    with_queued_work,
)
from support.simulated import SimulatedNode, job_spec, over_the_wire


def test_a_job_runs_on_its_nodes_and_ends_when_all_have_reported(cluster, n1, n2):
    job = cluster.submit(4, env={"TOKEN": "secret"})
    assert [launch["spec"]["env"] for launch in n2.launches.values()] == [{"TOKEN": "secret"}]
    n1.finish()
    cluster.run()
    assert outcome(cluster, job) == ("running", "running", None)
    n2.finish()
    cluster.run()
    detail = cluster.ask("job.show", job=job)
    assert outcome(cluster, job) == ("completed", "completed", 0)
    assert [(group["ranks"], group["exit_codes"]) for group in detail["tasks"]] == [([0, 1], [0, 0]), ([2, 3], [0, 0])]
    assert announced(cluster, "job.") == ["job.submitted", "job.started", "job.ended"]
    assert "secret" not in repr([detail, cluster.notices])
    assert_idle(cluster)


def test_a_job_waits_for_the_first_node(cluster):
    job = cluster.submit()
    assert outcome(cluster, job) == ("pending", "no_nodes", None)
    assert len(cluster.add_node("n1", 1).running) == 1


def test_the_first_failure_stops_the_other_nodes_and_is_the_cause(cluster, n1, n2):
    job = cluster.submit(4)
    n1.finish(exit_code=3, cause=FAILURE)
    cluster.run()
    assert [directive["stop"] for directive in n2.directives.values()] == [signal.SIGTERM]
    n2.finish(exit_code=143, cause=causes.rank_failure("signal", 143, 2, "n2", "was killed"))
    cluster.run()
    assert outcome(cluster, job) == ("failed", "exit_code", 3)


def test_a_killed_rank_is_the_cause_though_its_peers_abort_is_heard_first(cluster, n1, n2):
    job = cluster.submit(4)
    n2.finish(exit_code=14, cause=causes.rank_failure("aborted", 14, 2, "n2", "aborted"))
    cluster.run()
    n1.finish(exit_code=137, cause=causes.rank_failure("signal", 137, 0, "n1", "was killed"))
    cluster.run()
    assert outcome(cluster, job) == ("failed", "signal", 137)


def test_a_job_that_keeps_going_stops_nobody_and_still_fails(cluster, n1, n2):
    job = cluster.submit(4, keep_going=True)
    n1.finish(exit_code=3, failure=FAILURE)
    cluster.run()
    assert n2.directives == {}
    cluster.finish_all()
    assert outcome(cluster, job) == ("failed", "exit_code", 3)


def test_a_rank_that_leaves_before_a_fence_fails_the_job(cluster, n1, n2):
    job = cluster.submit(4)
    n1.finish(left={"rank": 1, "fences": 0})
    cluster.run()
    assert n2.directives == {}
    n2.tell(n2.running[0], "running", waiting=1)
    cluster.finish_all()
    assert outcome(cluster, job) == ("failed", "left_early", 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"tasks": 3}, "too_wide"),
        ({"programs": [{"argv": ["a"], "tasks": 1_000_000}] * 2}, "too_large"),
        ({"nodes": 2}, "invalid"),
        ({"tasks": 2, "nodes": 1, "tasks_per_node": 1}, "invalid"),
        ({"array": "5-1"}, "invalid"),
        ({"array": "1-2", "stdin": True}, "invalid"),
        ({"cwd": "relative"}, "invalid"),
        ({"env": {"A=B": "c"}}, "invalid"),
        ({"programs": [{"argv": ["a\0"], "tasks": 1}]}, "invalid"),
        ({"programs": [{"argv": [""], "tasks": 1}]}, "invalid"),
    ],
)
def test_a_refused_job_uses_no_id(cluster, n1, options, code):
    assert cluster.command("job.submit", spec=job_spec(**options))["code"] == code
    assert cluster.submit() == 1


def test_a_repeat_under_one_id_is_applied_once_for_each_user(cluster):
    def submit(user):
        return cluster.core.command(user, cluster.event("job.submit", id="same", spec=job_spec()))["job"]

    assert [submit("alice"), submit("alice"), submit("bob")] == [1, 1, 2]
    cluster.commit()
    cluster.restart()
    assert [submit("alice"), cluster.submit()] == [1, 3]


def test_a_refusal_stands_for_a_late_copy_of_the_command(cluster, n1):
    refusal = cluster.command("job.submit", id="same", spec=job_spec(4))
    cluster.add_node("n2", 2)
    assert cluster.command("job.submit", id="same", spec=job_spec(4)) == refusal


def test_an_expired_command_is_not_applied_unless_it_already_was(cluster):
    fields = {"spec": job_spec(), "expires": cluster.now + 30}
    accepted = cluster.command("job.submit", id="early", **fields)
    cluster.tick(31)
    late = cluster.command("job.submit", id="late", **fields)
    assert (late["code"], late["time"]) == ("expired", cluster.now)
    assert cluster.command("job.submit", id="early", **fields) == accepted
    assert len(cluster.ask("job.list")["jobs"]) == 1


def test_command_ids_are_forgotten_after_a_day_but_not_at_a_leap_of_the_clock(cluster):
    cluster.submit()
    cluster.pass_time(301)
    cluster.now += 86401
    for seconds, kept in ((1, 1), (300, 1), (300, 0)):
        cluster.tick(seconds)
        cluster.commit()
        assert len(cluster.store.commands_before(cluster.now, 10)) == kept


def test_a_pending_job_is_cancelled_at_once_and_never_runs(cluster, n1):
    cluster.submit(2)
    job = cluster.submit(2)
    cluster.command("job.cancel", job=job)
    assert outcome(cluster, job) == ("cancelled", "cancelled", 143)
    assert cluster.command("job.cancel", job=job)["code"] == "ended"
    cluster.finish_all()
    assert list(n1.starts) == [(1, 0)]


def test_a_running_job_keeps_its_cpus_until_the_node_has_stopped_it(cluster, n1):
    job, following = cluster.submit(2), cluster.submit(2)
    (launch,) = n1.running
    for sent, in_force in [(signal.SIGINT,) * 2, (signal.SIGTERM, signal.SIGINT), (signal.SIGKILL,) * 2]:
        cluster.command("job.cancel", job=job, signal=sent)
        assert n1.directives[launch]["stop"] == in_force
    assert (outcome(cluster, job), cluster.job(following)["state"]) == (("running", "ending", None), "pending")
    n1.finish()
    cluster.run()
    assert (outcome(cluster, job), cluster.job(following)["state"]) == (("cancelled", "cancelled", 130), "running")


def test_a_job_on_several_nodes_ends_though_one_gives_its_part_back(cluster, n1, n2):
    job = cluster.submit(4, cut_off=[n2])
    cluster.command("job.cancel", job=job, cut_off=[n2])
    n2.hello()
    cluster.finish_all()
    assert (outcome(cluster, job), n2.starts) == (("cancelled", "cancelled", 143), {})
    assert_idle(cluster)


def test_signals_are_counted_so_that_a_node_can_tell_new_ones_from_repeats(cluster, n1):
    job, waiting = cluster.submit(2), cluster.submit()
    cluster.command("job.signal", job=job, signal=10)
    cluster.command("job.signal", job=job, signal=12, cut_off=[n1])
    cluster.restart()
    cluster.run()
    assert [(each["signals"], each["signal_count"]) for each in n1.directives.values()] == [([10, 12], 2)]
    assert cluster.command("job.signal", job=waiting, signal=10)["code"] == "not_running"


@pytest.mark.parametrize(("kind", "fields"), [("job.cancel", {}), ("job.signal", {"signal": 10})])
def test_only_the_owner_and_admins_act_on_a_job(cluster, n1, kind, fields):
    job = cluster.submit()
    assert cluster.command(kind, "bob", job=job, **fields)["code"] == "forbidden"
    assert n1.directives == {}
    assert cluster.command(kind, "root", job=job, **fields)["type"] == "reply.accepted"
    assert cluster.command(kind, job=99, **fields)["code"] == "unknown_job"
    assert cluster.command(kind, job=job, index=0, **fields)["code"] == "unknown_job"


def test_others_see_a_jobs_state_but_not_its_arguments_or_output(cluster, n1):
    job = cluster.submit()
    n1.finish(cause=FAILURE)
    cluster.run()
    detail = cluster.ask("job.show", "bob", job=job)
    assert (detail["spec"], detail["job"]["message"], detail["job"]["state"]) == (None, "", "failed")
    assert cluster.ask("output.locate", "bob", job=job)["code"] == "forbidden"
    assert cluster.ask("job.list", "bob", ended=True, own=True)["jobs"] == []


def test_a_node_speaks_only_for_itself_and_its_own_tasks(cluster, n1, n2):
    job = cluster.submit(nodelist=["n1"])
    n2.tell(n1.running[0], "ended")
    n1.finish()
    assert not cluster.core.report("node.n2", over_the_wire(n1.outbox.pop()))
    stranger = cluster.nodes["n3"] = SimulatedNode("n3", 1)
    stranger.hello()
    assert not cluster.core.report("alice", over_the_wire(stranger.outbox.pop()))
    cluster.run()
    assert "connect as 'node.n3'" in stranger.rejection
    assert (cluster.job(job)["state"], node_states(cluster)) == ("running", ["up", "up"])


@pytest.mark.parametrize("elapsed", [1.0, SHORT])
def test_an_array_keeps_to_its_cap_with_queued_elements_counted(cluster, n1, n2, elapsed):
    job = cluster.submit(array="1-30%3")
    assert outcome(cluster, job, 30) == ("pending", "array_limit", None)
    while busy := [node for node in (n1, n2) if node.running]:
        assert len(n1.launches) + len(n2.launches) <= 3
        busy[0].finish(elapsed=elapsed)
        cluster.run()
    assert n1.starts + n2.starts == {(job, index): 1 for index in range(1, 31)}
    assert cluster.job(job)["elements"] == {"completed": 30}


def test_one_elements_failure_ends_no_other(cluster, n1):
    job = cluster.submit(array="1-4")
    n1.finish(exit_code=3, cause=FAILURE)
    cluster.finish_all()
    view = cluster.job(job)
    assert (view["state"], view["exit_code"], view["elements"]) == ("failed", 3, {"failed": 1, "completed": 3})
    assert view["message"].startswith(f"{job}_1: ")


def test_one_element_can_be_cancelled_wherever_it_is(cluster, n1):
    job = with_queued_work(cluster, n1)
    running, queued, unassigned = 3, 5, 20
    for index in (running, queued, unassigned):
        assert cluster.command("job.cancel", job=job, index=index)["type"] == "reply.accepted"
    codes = [cluster.command("job.cancel", job=job, index=index)["code"] for index in (1, unassigned, 21)]
    assert codes == ["ended", "ended", "unknown_job"]
    cluster.finish_all()
    assert {index for _, index in n1.starts} == set(range(1, 21)) - {queued, unassigned}
    assert cluster.job(job)["elements"] == {"completed": 17, "cancelled": 3}
    assert {cluster.job(job, index)["state"] for index in (running, queued, unassigned)} == {"cancelled"}


def test_a_huge_array_costs_rows_only_for_what_was_assigned(cluster, n1):
    job = with_queued_work(cluster, n1, "1-10000000")
    cluster.command("job.cancel", job=job)
    cluster.finish_all()
    assert cluster.job(job)["elements"] == {"completed": 2, "cancelled": 9_999_998}
    assert outcome(cluster, job, 9_999_999) == ("cancelled", "cancelled", 143)
    assert (len(n1.starts), len(cluster.store.allocations_after(job, 0, 100))) == (3, 6)
    assert_idle(cluster)


def test_nothing_is_queued_behind_long_tasks(cluster, n1):
    cluster.submit(array="1-20")
    n1.finish(elapsed=1.0)
    cluster.run()
    assert (len(n1.running), n1.queued) == (2, [])


def test_a_slot_that_stalls_gives_its_queue_back_and_gets_no_other(cluster, n1):
    job = with_queued_work(cluster, n1)
    cluster.pass_time(2)
    assert n1.queued == []
    cluster.finish_all()
    assert list(n1.starts.items()) == [((job, index), 1) for index in range(1, 21)]


def test_queued_work_moves_only_after_its_node_has_given_it_back(cluster, n1):
    job = with_queued_work(cluster, n1, "1-6")
    n2 = cluster.add_node("n2", 2)
    cluster.pass_time(2, cut_off=[n1])
    assert n2.launches == {}
    n1.finish()  # It starts the next one, having heard nothing of the recall.
    cluster.pass_time(1)
    assert list(n2.starts) == [(job, 5)]
    cluster.finish_all()
    assert n1.starts + n2.starts == {(job, index): 1 for index in range(1, 7)}


def test_cpus_that_fall_idle_take_over_part_of_a_queue(cluster, n1):
    other = cluster.submit(2, "bob")
    n2 = cluster.add_node("n2", 2)
    job = with_queued_work(cluster, n2, "1-6")
    n1.finish()
    cluster.run()
    assert list(n1.starts) == [(other, 0), (job, 5)]


def test_a_restarted_agent_keeps_its_tasks_and_gets_the_orders_that_it_missed(cluster, n1):
    jobs = [cluster.submit(), cluster.submit(cut_off=[n1])]
    n1.restart_agent()
    cluster.finish_all()
    assert n1.starts == {(job, 0): 1 for job in jobs}
    assert {cluster.job(job)["state"] for job in jobs} == {"completed"}


def test_a_rebooted_node_loses_its_tasks_and_never_runs_them_again(cluster, n1, n2):
    job = cluster.submit(4)
    n1.reboot()
    cluster.run()
    assert (n1.launches, [directive["stop"] for directive in n2.directives.values()]) == ({}, [signal.SIGTERM])
    cluster.finish_all()
    assert outcome(cluster, job) == ("lost", "node_lost", 125)
    assert_idle(cluster)


def test_a_lost_report_is_made_good_after_the_next_heartbeat(cluster, n1):
    job = cluster.submit()
    n1.finish()
    n1.outbox.clear()
    cluster.pass_time(1)
    assert cluster.job(job)["state"] == "completed"


def test_a_lost_order_is_made_good_though_no_other_follows(cluster, n1):
    job = cluster.submit(cut_off=[n1])
    cluster.pass_time(5)
    assert n1.starts == {(job, 0): 1}


def test_a_new_leader_learns_what_ended_meanwhile_and_gives_no_cpu_twice(cluster, n1):
    jobs = [cluster.submit(env={"N": str(number)}) for number in range(4)]
    n1.finish()
    n1.outbox.clear()
    cluster.restart()
    cluster.run()
    assert [cluster.job(job)["state"] for job in jobs] == ["completed", "running", "running", "pending"]
    assert [launch["spec"]["env"]["N"] for launch in n1.launches.values()] == ["1", "2"]


@pytest.mark.parametrize(("theirs", "words"), [("other", "cluster other"), ("test", "newer than the manager's store")])
def test_a_node_with_tasks_of_another_history_is_rejected_and_not_told_to_stop_them(cluster, theirs, words):
    node = cluster.nodes["n1"] = SimulatedNode("n1", 1)
    node.cluster, node.launches = theirs, {7: {}}
    node.hello()
    cluster.run()
    assert words in node.rejection
    assert (node.directives, node_states(cluster)) == ({}, [])


def test_a_silent_node_gets_no_work_and_loses_none_if_it_returns_in_time(cluster, n1):
    job = cluster.submit()
    cluster.pass_time(6, cut_off=[n1])
    waiting = cluster.submit(cut_off=[n1])
    assert node_states(cluster) == ["unreachable"]
    assert [cluster.job(each)["reason"] for each in (job, waiting)] == ["node_silent", "nodes_down"]
    cluster.pass_time(1)
    assert [cluster.job(each)["reason"] for each in (job, waiting)] == ["running", "running"]
    assert announced(cluster, "node.") == ["node.boot", "node.unreachable", "node.up"]


def test_a_node_that_stays_silent_loses_its_tasks_and_must_stop_them_when_it_returns(cluster, n1):
    job = cluster.submit()
    cluster.pass_time(21, cut_off=[n1])
    assert outcome(cluster, job) == ("lost", "node_lost", 125)
    cluster.pass_time(1)
    assert [directive["stop"] for directive in n1.directives.values()] == [signal.SIGTERM]
    cluster.finish_all()
    assert outcome(cluster, job) == ("lost", "node_lost", 125)
    assert_idle(cluster)


def test_silence_is_counted_afresh_by_a_new_leader(cluster, n1):
    job = cluster.submit()
    cluster.pass_time(15, cut_off=[n1])
    cluster.restart()
    cluster.pass_time(15, cut_off=[n1])
    assert cluster.job(job)["state"] == "running"


def test_a_node_that_leaves_gives_back_its_queue_and_keeps_what_runs(cluster, n1):
    with_queued_work(cluster, n1)
    n1.beat(leaving=True)
    cluster.run()
    assert (node_states(cluster), len(n1.running), n1.queued) == (["down"], 1, [])


def test_an_admin_may_remove_a_node_that_is_not_up(cluster, n1, n2):
    job = cluster.submit(4)
    attempts = [("alice", "n1"), ("root", "n1"), ("root", "n9")]
    codes = [cluster.command("node.remove", user, node=node)["code"] for user, node in attempts]
    assert codes == ["forbidden", "node_up", "unknown_node"]
    cluster.pass_time(6, cut_off=[n1])
    del cluster.nodes["n1"]
    cluster.command("node.remove", "root", node="n1")
    cluster.restart()
    cluster.finish_all()
    assert (outcome(cluster, job), node_states(cluster)) == (("lost", "node_lost", 125), ["up"])
    assert_idle(cluster)


def test_a_wait_is_answered_when_the_job_ends_or_the_hold_runs_out(cluster, n1):
    job = cluster.submit()
    assert cluster.ask("job.wait", job=job) is None
    cluster.pass_time(int(HOLD_SECONDS))
    assert cluster.ask("job.wait", job=job) is None
    cluster.finish_all()
    assert [answer["job"]["state"] for answer in cluster.answers] == ["running", "completed"]


def test_output_is_located_as_soon_as_there_is_news(cluster, n1):
    job = cluster.submit()
    first = cluster.ask("output.locate", job=job)
    (spool,) = first["spools"]
    assert (spool["state"], spool["ends"]) == ("running", {"n1": None})
    news = {"after": first["after"], "open": [spool["allocation"]], "seen": first["revision"]}
    assert cluster.ask("output.locate", job=job, **news) is None
    n1.finish(output=42)
    cluster.run()
    assert [answer["spools"] for answer in cluster.answers] == [[{**spool, "state": "ended", "ends": {"n1": 42}}]]


def test_a_watcher_that_starts_at_the_end_misses_nothing(cluster):
    assert cluster.ask("events.read", last=0, hold=True) is None
    cluster.submit()
    assert [[event["type"] for event in page["events"]] for page in cluster.answers] == [["job.submitted"]]


def test_the_last_events_of_a_job_are_counted_among_its_own(cluster, n1):
    job = cluster.submit()
    cluster.finish_all()
    cluster.submit()
    for last, expected in [(2, ["job.started", "job.ended"]), (9, ["job.submitted", "job.started", "job.ended"])]:
        assert [event["type"] for event in cluster.ask("events.read", job=job, last=last)["events"]] == expected


class Storm:
    """Commands, task ends, lost messages and crashes, in a random order."""

    def __init__(self, cluster, seed, destructive):
        self.cluster, self.rng, self.sizes = cluster, random.Random(seed), {}
        self.nodes = [cluster.add_node(name, cpus) for name, cpus in (("n1", 2), ("n2", 1), ("n3", 2))]
        self.weights = {self.submit: 2, self.finish: 25, self.deliver: 30, self.hear: 30, self.disturb: 4}
        self.weights |= {self.destroy: 3 * destructive, self.look: 2}

    def step(self):
        (action,) = self.rng.choices(list(self.weights), list(self.weights.values()))
        action(self.rng.choice(self.nodes))

    def submit(self, _):
        size, cap = self.rng.choice([1, 1, 4, 25]), self.rng.choice(["", "", "%3"])
        spec = job_spec(self.rng.choice([1, 1, 1, 2, 4]), **({"array": f"0-{size - 1}{cap}"} if size > 1 else {}))
        if job := self.cluster.core.command("alice", self.cluster.event("job.submit", spec=spec)).get("job"):
            self.sizes[job] = size
        self.cluster.commit()

    def finish(self, node):
        if node.running:
            node.finish(self.rng.choice(node.running), elapsed=self.rng.choice([SHORT] * 5 + [1.0]))

    def deliver(self, node):
        for _ in range(min(len(node.inbox), self.rng.randint(1, 5))):
            node.receive(node.inbox.popleft())
        slots = {node.launches[launch]["slot"]: node.launches[launch] for launch in node.running}
        if not self.weights[self.destroy]:
            assert sum(each["counts"][each["nodes"].index(node.name)] for each in slots.values()) <= node.cpus

    def hear(self, node):
        for _ in range(min(len(node.outbox), self.rng.randint(1, 5))):
            self.cluster.hear(node)
        if self.rng.random() < 0.7:
            self.cluster.commit()

    def disturb(self, node):
        cluster = self.cluster
        mishaps = [cluster.restart, node.restart_agent, node.inbox.clear, node.outbox.clear, node.beat]
        self.rng.choice([*mishaps, lambda: cluster.tick(0.25), lambda: cluster.tick(0.25)])()

    def target(self):
        job = self.rng.choice(list(self.sizes) or [1])
        return {"job": job, "index": self.rng.choice([None, self.rng.randrange(self.sizes.get(job, 1))])}

    def destroy(self, node):
        cluster = self.cluster
        roll = self.rng.random()
        if roll < 0.6:
            cluster.core.command("alice", cluster.event("job.cancel", **self.target()))
        elif roll < 0.7:
            node.reboot()
        elif roll < 0.8:
            cluster.core.command("root", cluster.event("node.remove", node=node.name))
        else:
            cluster.tick(self.rng.choice([6, 21]))
            for each in self.nodes:
                each.beat()

    def look(self, _):
        self.cluster.commit()
        for kind in ("job.show", "output.locate"):
            assert self.cluster.ask(kind, **self.target()).get("code") in (None, "unknown_job")


@pytest.mark.parametrize("destructive", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_through_any_mishaps_every_element_ends_once_and_all_cpus_come_back(cluster, seed, destructive):
    storm = Storm(cluster, seed, destructive)
    for _ in range(600):
        storm.step()
    cluster.pass_time(6)
    cluster.finish_all(SHORT)

    assert_idle(cluster)
    starts = sum((node.starts for node in storm.nodes), Counter())
    for job, size in storm.sizes.items():
        view, rows = cluster.job(job), cluster.store.allocations_after(job, 0, 100)
        counts = view["elements"] or {view["state"]: 1}
        assert Counter(row["cause"]["state"] for row in rows) + Counter(cancelled=size - len(rows)) == counts
        assert len({row["index"] for row in rows}) == len(rows)
        for row in rows:
            started, nodes = starts.pop((job, row["index"]), 0), len(row["shares"])
            assert started == nodes if row["cause"]["state"] == "completed" else started <= nodes
        assert destructive or counts == {"completed": size}
    assert not starts
    assert sorted(notice["job"] for notice in cluster.notices if notice["type"] == "job.ended") == list(storm.sizes)
    assert [notice["seq"] for notice in cluster.notices] == list(range(1, len(cluster.notices) + 1))


def test_a_job_that_has_ended_leaves_memory_without_the_collector(cluster, n1):
    with collector_paused():
        cluster.submit(array="1-5", name="leaves memory")
        cluster.finish_all()
        assert not [each for each in gc.get_objects() if type(each) is Job and each.row["name"] == "leaves memory"]
