"""The dashboard's server, without a browser."""

import json
import socket

import pytest

from controlplane import Client, OperationFailed
from support import topologies
from support.cluster import running_cluster
from support.web import dashboard, fetch, panels, untroubled


@pytest.fixture(scope="module")
def shared_cluster(broker, tmp_path_factory):
    broker.clean()
    with running_cluster(tmp_path_factory.mktemp("home"), broker.url, []) as running:
        running.start_agent("node1", *running.for_all)
        running.wait_for_nodes("node1")
        yield running


@pytest.fixture(scope="module")
def url(shared_cluster):
    with dashboard(shared_cluster) as address:
        yield address


def test_nothing_is_served_without_the_token_and_nothing_can_be_changed(url):
    site, token, _ = url.rsplit("/", 2)
    assert site.startswith("http://127.0.0.1:")
    for path in ("/", "/stream", "/app.js", f"/{token[:-1]}/", f"/{token}x/stream", f"/?token={token}", "/%C3%A9/"):
        assert fetch(site + path)[0] == 403
    assert [fetch(url + path)[0] for path in ("", "app.js", "..%2Fserver.py", "stream?after=x")] == [200, 200, 404, 400]
    assert fetch(url.rstrip("/")) == fetch(url)
    assert fetch(url + "stream", "POST")[0] == 405


def test_pages_of_a_filter_follow_each_other(cluster, url):
    wanted = cluster.client.submit_many([["true"]] * 30, name="a-needle-b", hold=True)
    cluster.client.submit(["true"], name="hay", hold=True)
    for tab, expected in (("all", wanted[::-1]), ("pending", wanted)):
        first = panels(url, "jobs", tab=tab, name="needle")["jobs"]
        second = panels(url, "jobs", tab=tab, name="needle", after=first["next"])["jobs"]
        assert ([job["id"] for job in first["jobs"] + second["jobs"]], second["next"]) == (expected, None)
    assert panels(url, "jobs", tab="running")["jobs"]["jobs"] == []
    assert "is not a job id" in panels(url, "job", job="x", until=bool)["job"]["trouble"]


def shows_the_error(found):
    return untroubled(found) and found["topologies"]["list"][0]["state"] == "ERROR"


def test_a_viewer_sees_only_what_its_user_may(cluster, url, broker, tmp_path):
    secret = "hunter2"
    with Client(broker.account_url("alice")) as alice:
        job = alice.wait(alice.submit(["sh", "-c", f"echo {secret} >&2; exit 1"], env={"KEY": "in-the-environment"}))
        file = topologies.write(tmp_path, *topologies.pipeline(fail_in="init", workers=1))
        with pytest.raises(OperationFailed):
            alice.topologies.up(file, overcommit=True).configure()
    with dashboard(cluster, "--broker", broker.account_url("bob")) as bobs_url:
        wanted = ("jobs", "job", "topologies", "events")
        bobs, admins = (panels(each, *wanted, job=job.id, until=shows_the_error) for each in (bobs_url, url))
    for private in (secret, "told to fail", "push/pull"):
        assert (private in json.dumps(admins), private in json.dumps(bobs)) == (True, False)
    assert "in-the-environment" not in json.dumps(admins)
    assert bobs["job"]["job"]["state"] == "failed"
    assert [box["name"] for box in bobs["topologies"]["graph"]["boxes"]] == ["source", "worker", "sink"]


def test_a_port_that_is_taken_is_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cluster.cplane("dashboard", "--listen", taken.getsockname()[1])
    assert (done.returncode, done.stdout) == (1, "")
    assert "Address already in use; give another --listen" in done.stderr
