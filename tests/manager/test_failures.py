"""Which elements of an array failed, and a rerun with other limits."""

from controlplane.manager import queries
from support.manager import FAILURE


def failures(cluster, job):
    found, page = [], {"after": 0, "more": True}
    while page["more"]:
        page = cluster.ask("job.failures", job=job, after=page["after"])
        found += page["failures"]
    return [(each["index"], each["state"], each["line"]) for each in found]


def run(cluster, node, fails):
    while node.running:
        launch = node.launches[node.running[0]]
        node.finish(**({"exit_code": 3, "cause": FAILURE} if fails(launch) else {}))
        cluster.run()


def test_only_the_last_attempt_counts_and_no_page_skips_any(cluster, monkeypatch):
    monkeypatch.setattr(queries, "_SCANNED_ELEMENTS", 3)
    monkeypatch.setattr(queries, "_PAGE_BYTES", 1)
    node, job = cluster.add_node("n1", 1), cluster.submit(array="1-9", lines=list("abcdefghi"), retries=1)
    run(cluster, node, lambda launch: launch["index"] in (4, 5, 9) or "attempt" not in launch)
    assert failures(cluster, job) == [(4, "failed", "d"), (5, "failed", "e"), (9, "failed", "i")]
    assert cluster.ask("job.show", job=job, index=5)["line"] == "e"


def test_lines_and_failures_are_only_for_the_owner_of_an_array(cluster):
    cluster.add_node("n1", 1)
    job = cluster.submit(array="1-2", lines=["secret", "secret"])
    assert cluster.ask("job.failures", "bob", job=job)["code"] == "forbidden"
    assert "line" not in cluster.ask("job.show", "bob", job=job, index=1)
    assert cluster.ask("job.failures", job=cluster.submit())["code"] == "invalid"


def test_a_rerun_can_have_other_limits_or_none(cluster):
    cluster.add_node("n1", 1, memory_mib=4096)
    job = cluster.submit(time_limit=5, memory_per_task=512)
    cluster.finish_all()

    def limits_after(**changes):
        again = cluster.command("job.rerun", job=job, failed=False, **changes)["job"]
        spec = cluster.ask("job.show", job=again)["spec"]
        return {name: spec[name] for name in ("time_limit", "memory_per_task", "memory_per_node") if name in spec}

    assert limits_after() == {"time_limit": 5, "memory_per_task": 512}
    assert limits_after(time_limit=60, memory_per_node=1024) == {"time_limit": 60, "memory_per_node": 1024}
    assert limits_after(time_limit=0, memory_per_node=0) == {}
