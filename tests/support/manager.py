"""Checks for tests of the manager against simulated nodes."""

from controlplane_schemas import causes

SHORT = 0.001
FAILURE = causes.rank_failure("exit_code", 3, 0, "n1", "exited with 3")


def outcome(cluster, job, index=None):
    view = cluster.job(job, index)
    return view["state"], view["reason"], view["exit_code"]


def node_states(cluster):
    return [node["state"] for node in cluster.ask("node.list")["nodes"]]


def announced(cluster, prefix):
    return [notice["type"] for notice in cluster.notices if notice["type"].startswith(prefix)]


def assert_idle(cluster):
    state = cluster.core.state
    assert (state.jobs, state.slots, cluster.store.live_allocations()) == ({}, {}, [])
    assert cluster.ask("cluster.status")["status"]["cpus_used"] == 0
    assert not any(node.steps for node in state.nodes.values())
    assert not any(node.launches for node in cluster.nodes.values())


def with_queued_work(cluster, node, array="1-20"):
    """Submit an array, and let one slot earn a queue by ending short tasks."""
    job = cluster.submit(array=array, cpus_per_task=node.cpus)
    for _ in range(2):
        node.finish(elapsed=SHORT)
        cluster.run()
    assert len(node.queued) == 3
    return job
