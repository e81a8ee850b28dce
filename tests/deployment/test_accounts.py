"""What the broker and the receivers refuse to an account that does not keep to its role."""

import time

import amqp
import pytest

from controlplane import Client
from controlplane_schemas import routes, wire
from support.broker import wait_until

SPARE = routes.node_queue("spare")
OWN_QUEUE = {
    "node.spare": SPARE,
    "ben": routes.reply_queue("ben", "t"),
    "cplane.gateway": routes.reply_queue("cplane.gateway", "t"),
}


def publish(channel, exchange, key, user, *events, header=(), **properties):
    channel.confirm_select()
    body = next(wire.encode(events or [{}], **dict(header)))
    channel.basic_publish_confirm(amqp.Message(body, user_id=user, **properties), exchange, key)


@pytest.mark.parametrize(
    ("account", "exchange", "key", "claimed"),
    [
        ("node.spare", routes.REPORTS, "node.n1", "node.spare"),
        ("node.spare", routes.REPORTS, "node.spare", "node.n1"),
        ("node.spare", routes.COMMANDS, "manager", "node.spare"),
        ("node.spare", routes.ORDERS, "node.n1", "node.spare"),
        ("node.spare", routes.JOURNAL, "manager", "node.spare"),
        ("node.spare", "", routes.MANAGER_QUEUE, "node.spare"),
        ("ben", routes.COMMANDS, "manager", "ann"),
        ("ben", routes.REPLIES, "ann.t", "ben"),
        ("ben", routes.TRAFFIC, "node.n1", "ben"),
        ("ben", routes.EVENTS, "job.1", "ben"),
        ("cplane.gateway", routes.COMMANDS, "manager", "cplane.manager"),
    ],
)
def test_the_broker_refuses_a_write(site, account, exchange, key, claimed):
    with (
        pytest.raises((amqp.AccessRefused, amqp.PreconditionFailed)),
        site.rabbit.channel(site.rabbit.account_url(account)) as channel,
    ):
        publish(channel, exchange, key, claimed)


@pytest.mark.parametrize(
    ("account", "exchange", "key"),
    [
        ("node.spare", routes.ORDERS, "node.n1"),
        ("node.spare", routes.ORDERS, "#"),
        ("node.spare", routes.COMMANDS, "manager"),
        ("node.spare", routes.TRAFFIC, "node.*"),
        ("node.spare", routes.REPLIES, "#"),
        ("ben", routes.REPLIES, "ann.#"),
        ("ben", routes.REPLIES, routes.reply_key("ben.x", "#")),
        ("ben", routes.REPLIES, "*.*"),
        ("ben", routes.COMMANDS, "manager"),
        ("ben", routes.JOURNAL, "#"),
        ("ben", routes.DEAD, "#"),
        ("cplane.gateway", routes.ORDERS, "#"),
    ],
)
def test_the_broker_refuses_a_read(site, account, exchange, key):
    with (
        pytest.raises(amqp.AccessRefused, match=r"exchange|topic"),
        site.rabbit.channel(site.rabbit.account_url(account)) as channel,
    ):
        channel.queue_declare(OWN_QUEUE[account], exclusive=True)
        channel.queue_bind(OWN_QUEUE[account], exchange, key)


@pytest.mark.parametrize("account", OWN_QUEUE)
@pytest.mark.parametrize("queue", [routes.node_queue("n9"), routes.JOURNAL, routes.CONTROLLER_QUEUE, "any"])
def test_no_account_declares_or_reads_a_queue_that_is_not_its_own(site, account, queue):
    for attempt in (
        lambda channel: channel.queue_declare(queue, exclusive=True),
        lambda channel: channel.basic_consume(queue),
    ):
        with pytest.raises(amqp.AccessRefused), site.rabbit.channel(site.rabbit.account_url(account)) as channel:
            attempt(channel)


@pytest.mark.parametrize(
    ("account", "queue"), [("node.spare", routes.node_queue("spare")), ("cplane.controller", routes.CONTROLLER_QUEUE)]
)
def test_a_daemon_may_fall_back_on_its_queues_spare_names(site, account, queue):
    with site.rabbit.channel(site.rabbit.account_url(account)) as channel:
        for name in routes.with_spares(queue)[1:]:
            assert channel.queue_declare(name, exclusive=True).queue == name
            channel.queue_delete(name)


def test_dead_lettering_under_anothers_key_reaches_the_manager_and_is_not_believed(site):
    hello = {
        "type": "node.hello",
        "node": "n1",
        "session": "s",
        "process": "p",
        "incarnation": "forged",
        "cluster": None,
    }
    before = site.client.status().invalid_events
    with site.rabbit.channel(site.rabbit.account_url("node.spare")) as channel:
        arguments = {
            "x-message-ttl": 0,
            "x-dead-letter-exchange": routes.REPORTS,
            "x-dead-letter-routing-key": "node.n1",
        }
        channel.queue_declare(SPARE, exclusive=True, arguments=arguments)
        channel.queue_bind(SPARE, routes.TRAFFIC, "node.spare")
        publish(channel, routes.TRAFFIC, "node.spare", "node.spare", {**hello, "cpus": 99, "held": [], "reports": []})
        wait_until(lambda: site.client.status().invalid_events > before, "the manager to count it")
    assert [node.cpus for node in site.client.nodes()] == [4, 4]


def test_a_user_cannot_act_for_another_by_naming_them(site):
    replies = []
    with site.rabbit.channel(site.rabbit.account_url("ben")) as channel:
        channel.queue_declare(OWN_QUEUE["ben"], exclusive=True)
        channel.queue_bind(OWN_QUEUE["ben"], routes.REPLIES, "ben.t")
        publish(
            channel,
            routes.COMMANDS,
            "manager",
            "ben",
            {"type": "job.list", "id": "x"},
            header={"as": "ann"},
            reply_to="t",
        )
        replies = wire.decode(wait_until(lambda: channel.basic_get(OWN_QUEUE["ben"], no_ack=True), "the reply").body)
    assert [reply["code"] for reply in replies["events"]] == ["forbidden"]


def test_a_node_cannot_answer_in_the_managers_place(site):
    with (
        Client(site.rabbit.account_url("ann")) as ann,
        site.rabbit.channel(site.rabbit.account_url("node.spare")) as channel,
    ):
        job = ann.submit(["true"], hold=True, chdir="/")
        call = ann.session.start({"type": "job.wait", "job": job})
        ann.session.pump(0)
        forged = [
            {"type": "reply.accepted", "to": call.request["id"], "job": 1},
            wire.error_reply(None, "stopped", "no"),
        ]
        publish(channel, routes.REPLIES, routes.reply_key("ann", ann.session._line._token), "node.spare", *forged)
        site.client.cancel(job)
        give_up = time.monotonic() + 20
        while not call.done and time.monotonic() < give_up:
            ann.session.pump()
    assert call.result()["job"]["state"] == "cancelled"
