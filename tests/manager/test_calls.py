"""Batch jobs, and the steps that a job calls for inside its allocation."""

import pytest

from controlplane_schemas import causes, limits
from support.manager import assert_idle, outcome
from support.simulated import job_spec

BATCH = {"script": "#!/bin/sh\nsecret", "variables": {}, "fills": False}


class Script:
    def __init__(self, cluster, tasks, **options):
        self.cluster, self.calls = cluster, []
        self.job = cluster.submit(tasks, batch=BATCH, **options)
        self.node = cluster.nodes[cluster.job(self.job)["nodes"][0]]
        self.launch = self.node.running[-1]

    def call(self, tasks=1, overlap=False, **options):
        request = {"spec": job_spec(tasks, **options), "changes": {"set": {"A": "secret"}, "unset": []}}
        self.calls.append({"number": len(self.calls), "state": "new", "request": {**request, "overlap": overlap}})
        self.report()
        return self.node.directives[self.launch]["answer"]

    def report(self):
        self.node.tell(self.launch, "running", calls=self.calls)
        self.cluster.run()

    def steps(self, user="alice"):
        return self.cluster.ask("job.show", user, job=self.job)["steps"]

    @property
    def states(self):
        return [step["state"] for step in self.steps()]

    def parts(self, step):
        nodes = self.cluster.nodes.values()
        return [(node, launch) for node in nodes for launch in node.launches.values() if launch.get("step") == step]

    def finish(self, step, **fields):
        for node, launch in self.parts(step):
            node.finish(launch["id"], **fields)
        self.cluster.run()


def test_steps_share_out_the_cpus_and_gpus_and_wait_for_them_across_a_restart(cluster):
    cluster.add_node("big", 4, gpus=2)
    script = Script(cluster, 3, gpus=2)
    states = [script.call(**asked)["state"] for asked in ({"gpus": 1}, {"tasks": 3}, {"tasks": 2, "gpus": 1})]
    assert states == ["started", "waiting", "started"]
    seats = [(launch["cpu_ids"], launch["gpu_ids"]) for step in (1, 3) for _, launch in script.parts(step)]
    assert seats == [([0], [0]), ([1, 2], [1])]
    assert script.call(3, overlap=True)["state"] == "started"
    cluster.restart()
    cluster.run()
    script.finish(1)
    assert script.states == ["completed", "pending", "running", "running"]
    script.finish(3)
    assert script.states == ["completed", "running", "completed", "running"]
    assert script.parts(2)[0][1]["changes"]["set"] == {"A": "secret"}


def test_a_step_fails_alone_and_the_scripts_end_is_the_jobs(cluster, n1, n2):
    script = Script(cluster, 4)
    script.call(4)
    script.finish(1, exit_code=3, cause=causes.rank_failure("exit_code", 3, 0, "n1", "exited with 3"))
    assert script.node.directives[script.launch]["answer"]["cause"]["exit_code"] == 3
    script.call(4)
    script.call(4)
    script.node.finish(script.launch)
    cluster.run()
    assert all(node.directives[launch["id"]]["stop"] == 15 for node, launch in script.parts(2))
    script.finish(2, exit_code=143)
    cluster.finish_all()
    assert (outcome(cluster, script.job)[0], script.states) == ("completed", ["failed", "cancelled", "cancelled"])
    assert_idle(cluster)


def test_the_loss_of_an_idle_node_ends_the_job(cluster, n1, n2):
    script = Script(cluster, 4)
    (n2 if script.node is n1 else n1).reboot()
    cluster.finish_all()
    assert outcome(cluster, script.job) == ("lost", "node_lost", 125)
    assert_idle(cluster)


def test_a_step_does_not_get_signals_from_before_its_start(cluster, n1):
    script = Script(cluster, 2)
    cluster.command("job.signal", job=script.job, signal=10)
    script.call()
    ((_, launch),) = script.parts(1)
    assert launch["directive"]["signal_count"] == 0
    cluster.command("job.signal", job=script.job, signal=12)
    assert n1.directives[launch["id"]]["signal_count"] == 1


def test_others_see_a_steps_state_but_not_its_words_and_only_the_first_node_gets_the_script(cluster, n1, n2):
    script = Script(cluster, 4)
    script.call(programs=[{"argv": ["echo", "secret"], "tasks": 1}])
    assert script.steps()[0]["command"] == ["echo", "secret"]
    assert script.steps("bob")[0]["state"] == "running"
    assert "secret" not in str([cluster.ask("job.show", "bob", job=script.job), cluster.notices])
    assert (n2 if script.node is n1 else n1).launches[script.launch]["spec"]["batch"]["script"] == ""


def test_a_step_past_a_limit_is_refused(cluster, monkeypatch):
    cluster.add_node("big", 4, memory_mib=4096)
    script = Script(cluster, 2, memory_per_node=1024)
    assert "2,048 MiB for 1 task, but job 1 has 2 CPUs and 1,024 MiB" in script.call(memory_per_node=2048)["message"]
    monkeypatch.setattr(limits, "MAX_STEPS", 2)
    script.calls.clear()
    assert [script.call()["state"], script.call()["state"]] == ["started", "refused"]


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"partition": ["gpu"]}, ["g"]),
        ({"partition": ["none", "ssd"]}, ["s"]),
        ({"partition": ["low"], "exclude": ["g", "s"]}, ["n1"]),
        ({"tasks": 3, "nodes": 1, "most_nodes": 3, "exclude": ["n1"]}, ["g", "s"]),
    ],
)
def test_partitions_exclusions_and_ranges_choose_the_nodes(cluster, n1, options, nodes):
    cluster.add_node("g", 2, labels=["partition=gpu"])
    cluster.add_node("s", 2, labels=["ssd"])
    job = cluster.submit(**options)
    assert sorted(cluster.job(job)["nodes"]) == nodes
    assert cluster.ask("job.show", job=job)["spec"].get("job_class") == ("low" if nodes == ["n1"] else None)


def test_a_partition_must_exist_and_be_open_to_the_user(cluster, n1):
    codes = [cluster.command("job.submit", spec=job_spec(partition=[name]))["code"] for name in ("debug", "urgent")]
    assert codes == ["unknown_partition", "forbidden"]


def test_a_call_cannot_put_an_environment_in_place_of_the_one_that_its_node_keeps(cluster):
    cluster.add_node("n1", 4, keeps_env=True)
    script = Script(cluster, 2, env={"A": "the job's"})
    script.call(env={"A": "for whichever job comes next"})
    ((_, launch),) = script.parts(1)
    assert "env" not in launch["spec"]
