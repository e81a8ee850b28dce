"""One set of promises that both buses keep, and then what only a real broker can show."""

import asyncio
import contextlib
import itertools
import socket

import pytest

from controlplane.bus.address import parse_address
from controlplane.bus.kombu_line import KombuLine
from controlplane.bus.line import LineDown, readable
from controlplane.bus.rabbit import RabbitBus
from controlplane.errors import Refused
from controlplane_schemas import routes, wire
from controlplane_schemas.bus import AccessRefused, BusError, Message, NotDeclared, QueueTaken
from controlplane_schemas.limits import MAX_MESSAGE_BYTES
from controlplane_schemas.routes import COMMANDS, EVENTS, ORDERS, REPLIES
from support.broker import PrivateBroker, wait_until
from support.simulated import Network, until

PASSWORD = "s3cret-word"
STATUS = {"type": "cluster.status", "id": "q1"}


@pytest.fixture(params=["memory", "rabbit"])
def network(request):
    return Network.for_test(request, request.param)


@pytest.fixture
def rabbit(request):
    return Network.for_test(request, "rabbit")


async def declared(network):
    bus = await network.connect()
    await bus.declare()
    return bus


async def listen(bus, queue, *bindings):
    inbox = asyncio.Queue()
    await bus.consume(queue, bindings, inbox.put_nowait)
    return inbox


async def bodies_before_end(inbox):
    bodies = []
    while (body := (await inbox.get()).body) != b"end":
        bodies.append(body)
    return bodies


async def take(bus, offset, count):
    async with contextlib.aclosing(await bus.read(offset)) as messages:
        return [await anext(messages) for _ in range(count)]


def test_topic_patterns_match_by_words(network):
    keys = ["a", "b", "a.b", "a.c", "a.b.c", "b.c", "a.b.b.c"]
    expected = {
        "a": ["a"],
        "a.b": ["a.b"],
        "*": ["a", "b"],
        "a.*": ["a.b", "a.c"],
        "*.*.c": ["a.b.c"],
        "#": keys,
        "a.#": ["a", "a.b", "a.c", "a.b.c", "a.b.b.c"],
        "#.c": ["a.c", "a.b.c", "b.c", "a.b.b.c"],
        "a.#.c": ["a.c", "a.b.c", "a.b.b.c"],
        "#.b.*": ["a.b.c", "b.c", "a.b.b.c"],
        "a*": [],
    }

    async def scenario():
        bus = await declared(network)
        inboxes = {each: await listen(bus, f"cplane.t{each}", (EVENTS, each), (ORDERS, "end")) for each in expected}
        for key in keys:
            bus.publish(EVENTS, [key], key.encode())
        bus.publish(ORDERS, ["end"], b"end")
        return {each: [body.decode() for body in await bodies_before_end(inboxes[each])] for each in expected}

    assert network.run(scenario()) == expected


@pytest.mark.parametrize("others", [0, 1000])
def test_several_keys_give_each_queue_one_copy(network, others):
    async def scenario():
        bus = await declared(network)
        patterns = [["a", "b", "*"], ["b"], ["x.last"], ["c"]]
        inboxes = [
            await listen(bus, f"cplane.t{number}", *((ORDERS, pattern) for pattern in [*bound, "end"]))
            for number, bound in enumerate(patterns)
        ]
        bus.publish(ORDERS, ["a", "b", *(f"x.{number}" for number in range(others)), "x.last"], b"order")
        bus.publish(ORDERS, ["end"], b"end")
        return [len(await bodies_before_end(inbox)) for inbox in inboxes]

    assert network.run(scenario()) == [1, 1, 1, 0]


def test_messages_arrive_whole_and_in_order_even_if_the_sender_then_closes(network):
    bodies = [b"", bytes(range(256)) * 2000, *(b"%d" % number for number in range(500))]

    async def scenario():
        sender = await declared(network)
        inbox = await listen(await network.connect(), "cplane.t", (ORDERS, "k"), (EVENTS, "k"))
        for exchange, body in zip(itertools.cycle([ORDERS, EVENTS]), [*bodies, b"end"]):
            sender.publish(exchange, ["k"], body)
        await sender.close()
        return await bodies_before_end(inbox)

    assert network.run(scenario()) == bodies


def test_the_largest_allowed_message_gets_through(network):
    async def scenario():
        bus = await declared(network)
        inbox = await listen(bus, "cplane.t", (ORDERS, "k"))
        bus.publish(ORDERS, ["k"], bytes(MAX_MESSAGE_BYTES))
        return len((await inbox.get()).body)

    assert network.run(scenario()) == MAX_MESSAGE_BYTES


def test_a_message_names_its_senders_account_and_reply_address(network):
    async def scenario():
        inbox = await listen(await declared(network), "cplane.t", (COMMANDS, "k"))
        alice = await network.connect("alice")
        alice.publish(COMMANDS, ["k"], b"1", reply_to="token")
        alice.publish(COMMANDS, ["k"], b"2")
        return [await inbox.get(), await inbox.get()]

    assert network.run(scenario()) == [
        Message(COMMANDS, "k", "alice", "token", b"1"),
        Message(COMMANDS, "k", "alice", None, b"2"),
    ]


def test_a_queue_has_one_holder_until_that_one_closes(network):
    async def scenario():
        first, second = await declared(network), await network.connect()
        await listen(first, "cplane.t", (ORDERS, "old"))
        with pytest.raises(QueueTaken):
            await listen(second, "cplane.t")
        assert isinstance(await second.wait_closed(), QueueTaken)
        await first.close()
        inbox = None
        while inbox is None:  # RabbitMQ 4 lets go of it a moment after the connection has closed.
            with contextlib.suppress(QueueTaken):
                third = await network.connect()
                inbox = await listen(third, "cplane.t", (ORDERS, "new"))
        third.publish(ORDERS, ["old"], b"for the last holder")
        third.publish(ORDERS, ["new"], b"end")
        assert await bodies_before_end(inbox) == []

    network.run(scenario())


def test_a_claim_that_fails_leaves_the_connection_open_to_try_again(network):
    async def scenario():
        first, second = await declared(network), await network.connect()
        assert [await bus.claim("cplane.t") for bus in (first, first, second, second)] == [True, True, False, False]
        other = await listen(second, "cplane.u", (ORDERS, "k"))
        held = await listen(first, "cplane.t", (ORDERS, "k"))
        second.publish(ORDERS, ["k"], b"end")
        assert await bodies_before_end(other) == await bodies_before_end(held) == []
        assert not await first.claim("cplane.u")
        await first.close()
        while not await second.claim("cplane.t"):
            pass
        with pytest.raises(QueueTaken):
            await listen(await network.connect(), "cplane.t")

    network.run(scenario())


def test_of_many_who_claim_at_once_one_wins(network):
    async def scenario():
        buses = [await declared(network) for _ in range(5)]
        return await asyncio.gather(*(bus.claim("cplane.t") for bus in buses))

    assert sorted(network.run(scenario())) == [False] * 4 + [True]


def test_appends_may_overlap(network):
    async def scenario():
        bus = await declared(network)
        await asyncio.gather(*(bus.append(b"%d" % number) for number in range(100)))
        return await take(bus, 0, 100)

    assert network.run(scenario()) == [(number, b"%d" % number) for number in range(100)]


@pytest.mark.parametrize("action", ["consume", "append", "read", "publish"])
def test_use_before_any_manager_has_run_ends_with_not_declared(network, action):
    async def publish(bus):
        bus.publish(ORDERS, ["k"], b"")
        raise await bus.wait_closed()

    actions = {
        "consume": lambda bus: listen(bus, "cplane.t", (ORDERS, "k")),
        "append": lambda bus: bus.append(b"entry"),
        "read": lambda bus: bus.read(0),
        "publish": publish,
    }

    async def scenario():
        with pytest.raises(NotDeclared):
            await actions[action](await network.connect())

    network.run(scenario())


def test_only_an_unroutable_message_with_a_reply_address_comes_back(network):
    async def scenario():
        bus, returned = await declared(network), asyncio.Queue()
        bus.on_returned = returned.put_nowait
        await listen(bus, "cplane.t", (COMMANDS, "there"))
        bus.publish(COMMANDS, ["nobody"], b"no reply address")
        bus.publish(COMMANDS, ["there"], b"routed", reply_to="token")
        bus.publish(COMMANDS, ["nobody"], b"lost", reply_to="token")
        assert await returned.get() == Message(COMMANDS, "nobody", bus.account, "token", b"lost")

    network.run(scenario())


def test_the_journal_outlives_its_writer_and_is_read_from_any_offset(network):
    entries = [(number, b"entry %d" % number) for number in range(200)]

    async def scenario():
        writer = await declared(network)
        for _, body in entries:
            await writer.append(body)
        await writer.close()
        reader = await declared(network)
        assert await take(reader, 0, 1) == entries[:1]  # Leaving early must not harm the connection.
        assert await take(reader, 0, 200) == entries
        assert await take(reader, 197, 3) == entries[197:]

    network.run(scenario())


@pytest.mark.parametrize("offset", [1, 50, 2**40])
def test_a_reader_at_or_past_the_end_gets_what_is_appended_next(network, offset):
    async def scenario():
        writer = await declared(network)
        await writer.append(b"old")
        async with contextlib.aclosing(await (await network.connect()).read(offset)) as messages:
            waiting = asyncio.ensure_future(anext(messages))
            await writer.append(b"new")
            return await waiting

    assert network.run(scenario()) == (1, b"new")


def test_closing_wakes_all_who_wait_and_refuses_further_use(network):
    async def scenario():
        bus = await declared(network)
        reading = asyncio.ensure_future(anext(await bus.read(0)))
        waiting = asyncio.ensure_future(bus.wait_closed())
        await listen(bus, "cplane.t")
        assert not waiting.done()
        await bus.close()
        await bus.close()
        assert "closed" in str(await waiting)
        bus.publish(ORDERS, ["k"], b"dropped quietly")
        uses = (bus.append(b""), bus.read(0), bus.declare(), bus.claim("cplane.u"), listen(bus, "cplane.u"))
        for refused in (reading, *uses):
            with pytest.raises(BusError):
                await refused

    network.run(scenario())


def test_losing_the_journal_ends_the_writers_connection(rabbit, broker):
    async def scenario():
        bus = await declared(rabbit)
        await bus.append(b"first")
        with broker.channel() as channel:
            channel.queue_delete(routes.JOURNAL)
        with pytest.raises(BusError) as raised:
            await bus.append(b"second")
        assert await bus.wait_closed() is raised.value

    rabbit.run(scenario())


def test_a_queue_that_the_broker_forgets_without_a_word_ends_its_holders_connection(private_broker):
    forget = """Name = rabbit_misc:r(<<"/">>, queue, <<"cplane.t">>), {ok, Queue} = rabbit_amqqueue:lookup(Name),
        [catch rabbit_amqqueue:internal_delete(Each, <<"test">>) || Each <- [Name, Queue]]."""  # As 3.10 and 4 take it.

    async def scenario():
        bus = await network.connect()
        await listen(bus, "cplane.t")
        await asyncio.to_thread(private_broker.ctl, "eval", forget)
        return await bus.wait_closed()

    network = Network(private_broker)
    assert "no queue 'cplane.t'" in str(network.run(scenario()))


def refusals(url):
    """What RabbitBus and KombuLine raise."""
    with pytest.raises(BusError) as from_bus:
        asyncio.run(RabbitBus.connect(parse_address(url)))
    with pytest.raises((Refused, LineDown)) as from_line:
        KombuLine(parse_address(url))
    return from_bus.value, from_line.value


def test_a_wrong_password_is_refused_and_never_shown(broker):
    errors = refusals(broker.url_for("alice", PASSWORD))
    assert [type(error) for error in errors] == [AccessRefused, Refused]
    for error in errors:
        assert "refused the user name or password of 'alice'" in str(error)
        assert PASSWORD not in repr(error)


def test_an_unknown_virtual_host_is_named(broker):
    address = parse_address(broker.url)
    errors = refusals(broker.url_for(address.account, address.password, vhost="no/such"))
    assert [type(error) for error in errors] == [AccessRefused, Refused]
    assert all("no virtual host 'no/such'" in str(error) for error in errors)


def test_a_broker_that_is_down_is_named_with_the_cause():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        errors = refusals(f"amqp://alice:{PASSWORD}@127.0.0.1:{port}")
    assert [type(error) for error in errors] == [BusError, LineDown]
    for error in errors:
        assert f"cannot reach the broker at 127.0.0.1:{port}: Connection refused" in str(error)
        assert PASSWORD not in repr(error)


@pytest.mark.parametrize("turns", range(12))
def test_a_connection_attempt_can_be_abandoned_at_any_stage(rabbit, turns):
    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as silent:
            address = parse_address(f"amqp://127.0.0.1:{silent.getsockname()[1]}")
            attempt = asyncio.ensure_future(RabbitBus.connect(address))
            for _ in range(turns):
                await asyncio.sleep(0)
            attempt.cancel()
            with pytest.raises(asyncio.CancelledError):
                await attempt
            await declared(rabbit)

    rabbit.run(scenario())


async def replies_to(line):
    return await until(line.receive)


def test_a_line_sends_requests_under_its_account_and_gets_the_replies(rabbit, broker):
    reply = {"type": "reply.output", "to": "q1", "data": bytes(range(256)) * 2000, "next": 7, "skipped": False}

    async def scenario():
        bus = await declared(rabbit)
        inbox = await listen(bus, routes.MANAGER_QUEUE, (COMMANDS, routes.MANAGER_KEY))
        with contextlib.closing(KombuLine(parse_address(broker.account_url("alice")))) as line:
            line.send([STATUS])
            request = await inbox.get()
            assert (request.account, wire.decode(request.body)["events"]) == ("alice", [STATUS])
            assert line.receive() == []
            key = routes.reply_key("alice", request.reply_to)
            bus.publish(REPLIES, [key], next(wire.encode([reply])))
            await until(lambda: readable([line.fileno()], 0))
            assert await replies_to(line) == [reply]
            for damaged in (b"{", b""):
                bus.publish(REPLIES, [key], damaged)
                assert [each["code"] for each in await replies_to(line)] == ["malformed"]

    rabbit.run(scenario())


def test_a_line_bounces_requests_until_a_manager_listens(rabbit, broker_url):
    async def scenario():
        with contextlib.closing(KombuLine(parse_address(broker_url))) as line:
            line.send([STATUS])
            before_declare = await replies_to(line)
            bus = await declared(rabbit)
            line.send([STATUS])
            assert await replies_to(line) == before_declare
            assert [(each["to"], each["code"]) for each in before_declare] == [("q1", "unroutable")]
            inbox = await listen(bus, routes.MANAGER_QUEUE, (COMMANDS, routes.MANAGER_KEY))
            line.send([STATUS])
            assert wire.decode((await inbox.get()).body)["events"] == [STATUS]

    rabbit.run(scenario())


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_broker_restart_is_noticed_and_keeps_the_journal(tmp_path):
    async def scenario(network, private):
        bus = await declared(network)
        await bus.append(b"kept")
        with contextlib.closing(KombuLine(parse_address(private.url))) as line:
            line.send([STATUS])
            await replies_to(line)
            await asyncio.to_thread(private.stop)
            assert "lost the connection" in str(await bus.wait_closed())
            with pytest.raises(LineDown):
                wait_until(line.receive, "the line to fail")
            for use in (line.receive, lambda: line.send([STATUS])):
                with pytest.raises(LineDown):
                    use()
        await asyncio.to_thread(private.start)
        while True:
            with contextlib.suppress(BusError):  # The stream comes back a little after the broker does.
                return await take(await declared(network), 0, 1)
            await network.disconnect_all()

    with PrivateBroker(tmp_path) as private:
        network = Network(private)
        assert network.run(scenario(network, private), seconds=100) == [(0, b"kept")]
