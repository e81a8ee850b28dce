"""A topology outlives its controller, its manager, an agent and a node."""

import grp
import os
import pwd

import amqp
import pytest

from controlplane.bus.address import parse_address
from controlplane_schemas import routes, wire
from support.broker import wait_until
from support.cluster import Cluster, is_running
from support.topologies import device, numbers, pipeline, running, states, up, wait_for_flow, write


@pytest.fixture
def cluster(broker_url, tmp_path):
    """With its controller in a process of its own."""
    with Cluster(tmp_path / "home", broker_url) as cluster:
        cluster.start_manager("manager")
        cluster.start("controller", "serve", "controller")
        for node in ("node1", "node2"):
            cluster.start_agent(node)
        cluster.wait_for_nodes("node1", "node2")
        yield cluster


@pytest.mark.parametrize("client_stays", [True, False])
def test_the_next_controller_finishes_a_transition_that_was_under_way(cluster, tmp_path, client_stays):
    topology = up(cluster, tmp_path, *pipeline(wait_in="init_task", gate=tmp_path / "go"))
    cluster.start("spare", "serve", "controller")
    wait_until(lambda: "another controller leads" in cluster.log("spare"), "the spare to stand by")
    command = cluster.popen("topo", "configure", topology.name)
    wait_until(lambda: states(topology)["worker_1"] == "INITIALIZING TASK", "the transition to be under way")
    pids = numbers(topology, "pid")
    if not client_stays:
        command.kill()
    cluster.kill("controller")
    (tmp_path / "go").touch()
    assert command.wait() == (0 if client_stays else -9)
    wait_until(lambda: topology.state().info.last_command.ok, "the result to be recorded")
    assert (topology.start().state, numbers(topology, "pid")) == ("RUNNING", pids)
    assert "resuming" in cluster.log("spare")


def test_the_next_controller_reports_a_transition_that_never_ends(cluster, tmp_path):
    topology = up(cluster, tmp_path, device("stuck", wait_in="init_task"))
    command = cluster.popen("topo", "configure", topology.name, "--timeout", "3s")
    wait_until(lambda: topology.state().state == "INITIALIZING TASK", "the transition to be under way")
    cluster.kill("controller")
    cluster.start("controller", "serve", "controller")
    assert "the time ran out at INIT TASK: stuck on node" in command.communicate()[1]
    assert topology.state().info.last_command.ok is False


def test_data_flows_on_with_no_manager_controller_or_agent_and_control_comes_back(cluster, tmp_path):
    topology = running(cluster, tmp_path, *pipeline())
    pids = numbers(topology, "pid")
    for name in list(cluster.daemons):
        cluster.kill(name)
    assert "no device controller answers" in cluster.cplane("topo", "state", "t", env={"CPLANE_PATIENCE": "1s"}).stderr
    cluster.start_manager()
    cluster.start_agent("node1")
    cluster.wait_for_nodes("node1")
    unknown = [each for each in topology.state().devices if each.node == "node2"]
    assert {(each.state, each.reason) for each in unknown} == {("UNDEFINED", "node node2 does not answer")}
    cluster.start_agent("node2")
    wait_until(lambda: topology.state().state == "RUNNING", "node2 to answer")
    assert (topology.stop().undelivered, numbers(topology, "pid")) == ({}, pids)
    assert numbers(topology, "count")["sink"] == numbers(topology, "count")["source"]


def test_the_devices_of_a_lost_node_fail_and_a_restart_moves_them(cluster, tmp_path):
    topology = running(cluster, tmp_path, *pipeline())
    pids, (node,) = numbers(topology, "pid"), {each.node for each in topology.state("sink").devices}
    lost = [each.path for each in topology.state().devices if each.node == node]
    cluster.keeper(node).kill()
    wait_until(lambda: topology.state().state == "ERROR", "the loss to show")
    assert {each.path: each.reason for each in topology.state().devices if each.reason} == dict.fromkeys(
        lost, f"node {node} was lost"
    )
    assert [is_running(pid) for pid in pids.values()] == [path not in lost for path in pids]
    state = topology.restart()
    assert (state.state, node in {each.node for each in state.devices}) == ("RUNNING", False)
    wait_for_flow(topology, "worker_0", "worker_1", "sink")
    topology.down()


def test_a_node_that_joins_later_is_not_given_devices_and_none_at_all_is_refused_at_once(head, tmp_path):
    file = write(tmp_path, device("a", "count = 2"))
    assert "needs 2 CPUs, and no node is available" in head.cplane("topo", "up", file).stderr
    head.start_agent("early")
    wait_until(lambda: '"joined"' in head.log("early"), "the agent to join")
    head.kill("early")
    topology = head.client.topologies.create(file, None, None, None, False)
    for node in ("late", "early"):
        head.start_agent(node)
    assert [(each.node, each.state) for each in topology.drive("up", None, 30).devices] == [("early", "IDLE")] * 2


def test_others_may_look_and_a_groups_members_may_control(cluster, broker, tmp_path):
    nobody = pwd.getpwnam("nobody")
    file = write(tmp_path, device("only", fail_in="init"))
    name = cluster.client.topologies.up(file, group=grp.getgrgid(nobody.pw_gid).gr_name).name

    def as_user(user, request):
        """The manager's account may say whom it acts for, as a gateway does."""
        with broker.channel() as channel:
            return ask_as(channel, parse_address(broker.url).account, user, {**request, "name": name})

    drive = {"type": "topo.drive", "verb": "configure", "timeout": 9, "devices": None}
    assert "is not an admin, or a member of" in as_user("bob", drive)["message"]
    assert "told to fail" in as_user("nobody", drive)["result"]["message"]
    seen = as_user("bob", {"type": "topo.state"})
    assert (seen["state"], seen["reasons"], seen["record"]["operation"]) == ("ERROR", {}, None)
    assert as_user("nobody", {**drive, "verb": "update"})["code"] == "forbidden"
    assert cluster.client.topologies[name].state().info.last_command.user == "nobody"


def ask_as(channel, account, user, request):
    token = os.urandom(4).hex()
    queue = channel.queue_declare(exclusive=True).queue
    channel.queue_bind(queue, routes.REPLIES, routes.reply_key(account, token))
    body = next(wire.encode([{**request, "id": token}], **{"as": user}))
    channel.basic_publish(amqp.Message(body, user_id=account, reply_to=token), routes.COMMANDS, routes.CONTROLLER_KEY)
    return wire.decode(bytes(wait_until(lambda: channel.basic_get(queue, no_ack=True), "a reply").body))["events"][0]
