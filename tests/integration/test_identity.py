"""Who may do what, and as which Unix user their tasks run."""

import os
import pwd
import tempfile
from pathlib import Path

import pytest

from controlplane import Client, Refused
from support.broker import wait_until

IS_ROOT = os.geteuid() == 0
as_root = pytest.mark.skipif(not IS_ROOT, reason="needs root, to run tasks as another user")


def add_node(cluster, *flags, name="n1", **options):
    cluster.start_agent(name, "--cpus", 4, *flags, **options)
    cluster.wait_for_nodes(name)


def test_users_act_only_on_their_own_jobs_and_admins_on_all(head, broker):
    add_node(head, *head.for_all)
    with Client(broker.account_url("alice")) as alice, Client(broker.account_url("bob")) as bob:
        job = alice.submit(["sh", "-c", "echo private; exec sleep 999"])
        head.wait_for_output(job, "private")
        seen = bob.show(job)
        assert (seen.job.owner, seen.job.state, seen.spec) == ("alice", "running", None)
        direct = {"type": "output.read", "node": "n1", "allocation": 1, "offset": 0, "limit": 100}
        for attempt in (
            lambda: bob.cancel(job),
            lambda: bob.signal(job, "KILL"),
            lambda: list(bob.logs(job)),
            lambda: bob.remove_node("n1"),
            lambda: bob.session.call({**direct, "owner": "alice"}),
        ):
            with pytest.raises(Refused, match="admin"):
                attempt()
        assert bob.session.call({**direct, "owner": "bob"})["data"] == b""
        head.client.cancel(job)
        assert alice.wait(job).state == "cancelled"


def test_a_nodes_account_speaks_for_that_node_alone_and_gives_no_commands(head, broker):
    env = {"CPLANE_BROKER": broker.account_url("node.n1")}
    add_node(head, *head.for_all, env=env)
    head.start_agent("n2", env=env)
    wait_until(lambda: "may not speak for this node" in head.log("n2"), "the second agent to be turned away")
    assert [node.name for node in head.client.nodes()] == ["n1"]
    assert "cannot give commands" in head.cplane("submit", "true", env=env).stderr


def test_no_broker_credential_reaches_a_task_a_keeper_or_a_log(head, broker):
    url = broker.account_url("alice")
    add_node(head, *head.for_all)
    environment = head.ok("run", "env", env={"CPLANE_BROKER": url, "MY_COPY": f"--broker={url}"})
    assert "CPLANE_RANK=0" in environment
    for text in (environment, str(head.keeper("n1").environ()), head.log("n1"), head.log("manager")):
        assert "amqp://" not in text


def test_an_owner_that_a_node_cannot_map_fails_at_once_with_the_remedy(head, broker):
    add_node(head)
    done = head.cplane("run", "true", env={"CPLANE_BROKER": broker.account_url("alice")})
    assert done.returncode == 125
    assert ("--run-as USER" if IS_ROOT else "--allow-user alice") in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_two_agents_cannot_share_a_folder(head):
    add_node(head)
    assert "already running here" in head.cplane("agent", "--name", "n1").stderr


@as_root
def test_a_gateway_names_its_caller_and_root_is_not_run_unless_allowed(head):
    add_node(head)
    head.start("gateway", "serve", "gateway")
    wait_until((head.home / "gateway.sock").exists, "the gateway's socket")
    done = head.cplane("run", "true", env={"CPLANE_BROKER": f"unix:{head.home}/gateway.sock"})
    assert (done.returncode, head.job(1).owner) == (125, "root")
    assert "--run-as root" in done.stderr


@as_root
def test_a_root_agent_runs_tasks_and_opens_their_files_as_the_user(head, tmp_path):
    add_node(head, "--run-as", "nobody")
    nobody = pwd.getpwnam("nobody")
    ids = head.ok("run", "-D", "/", "sh", "-c", "id -u; id -G; ls /proc/self/fd | wc -l").split()
    assert ids == [str(nobody.pw_uid), str(nobody.pw_gid), "5"]  # Three streams, PMI, and the listing's own.
    (tmp_path / "precious").write_text("root's")
    assert "Permission denied" in head.cplane("run", "-D", "/", "-o", tmp_path / "precious", "true").stderr
    assert (tmp_path / "precious").read_text() == "root's"
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o777)
        head.ok("run", "-D", shared, "-o", "out", "true")
        assert Path(shared, "out").stat().st_uid == nobody.pw_uid
