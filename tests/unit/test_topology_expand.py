"""Wiring, checking and drawing."""

import pytest

from controlplane.errors import UsageError
from controlplane.topology.drawing import draw
from controlplane.topology.expand import expand
from controlplane.topology.files import load
from controlplane_schemas.events.members import Member
from controlplane_schemas.validation import schema_for


def device(name, count=None, extra="", command="prog", **channels):
    lines = [f"[devices.{name}]", f'command = "{command}"', extra, "" if count is None else f"count = {count}"]
    return "\n".join([*lines, *(f'channels.{key} = "{value}"' for key, value in channels.items()), ""])


def spelled(kind, method, rest):
    return f"type={kind},method={method},{rest}"


def pipeline(processors):
    return (
        device("sampler", raw="push bind")
        + device("processor", processors, raw="pull connect", cooked="push connect")
        + device("sink", cooked="pull bind")
    )


@pytest.fixture
def define(tmp_path):
    def define(text):
        (tmp_path / "t.toml").write_text(text)
        return load(str(tmp_path / "t.toml")).definition

    return define


@pytest.fixture
def build(define):
    def build(*texts):
        members = expand(define("".join(texts)))
        assert schema_for(Member).load(members, many=True) == members
        return {member["path"]: member for member in members}

    return build


def peers(member):
    return [socket["peers"] for socket in member["sockets"]]


def test_by_default_one_socket_connects_to_every_binder(build):
    members = build(device("a", 2, x="push bind"), device("b", 3, x="pull connect"))
    assert peers(members["b_2"]) == [["a_0 x 0", "a_1 x 0"]]
    assert {socket["link"] for member in members.values() for socket in member["sockets"]} == {"x"}


def test_instance_wiring_makes_separate_links(build):
    members = build(device("a", 2, x="push bind"), device("b", 2, x=spelled("pull", "connect", "wiring=instance")))
    assert peers(members["b_1"]) == [["a_1 x 0"]]
    first, second, *rest = (member["sockets"][0]["link"] for member in members.values())
    assert first != second and rest == [first, second]


def test_each_wiring_makes_a_sub_channel_for_each_peer(build):
    members = build(
        device("a", 2, x=spelled("pair", "bind", "wiring=each")),
        device("b", 3, x=spelled("pair", "connect", "wiring=each")),
    )
    assert [socket["index"] for socket in members["a_1"]["sockets"]] == [0, 1, 2]
    assert peers(members["b_2"]) == [["a_0 x 2"], ["a_1 x 2"]]


def test_dds_i_picks_a_sub_channel_and_dds_i_n_a_binder(build):
    def picker(option):
        return device("b", 2, 'kind = "fairmq"', f"p --channel-config x:type=pull,method=connect {option}")

    members = build(device("a", x=spelled("push", "bind", "numSockets=2")), picker("--dds-i x:{index}"))
    assert (peers(members["b_1"]), members["b_1"]["argv"]) == ([["a x 1"]], ["p"])
    assert peers(build(device("a", 2, x="push bind"), picker("--dds-i-n x:{index}-2"))["b_1"]) == [["a_1 x 0"]]


def test_a_collection_is_one_unit_and_keeps_its_local_links(build):
    members = build(
        device("a", command="p {index}", x="push bind"),
        device("b", 2, command="p {collection_index} {index}", x="pull connect"),
        '[collections.lane]\ndevices = ["a", "b"]\ncount = 3\nminimum = 2\nlocal = ["x"]',
    )
    last = members["lane_2/b_1"]
    assert (last["unit"], last["family"], last["minimum"], last["argv"]) == ("lane_2", "lane", 2, ["p", "2", "1"])
    assert (peers(last), members["lane_2/a"]["argv"]) == ([["lane_2/a x 0"]], ["p", "2"])


def test_fixed_addresses_that_meet_share_a_link(build):
    members = build(device("a", out="push bind tcp://*:7001"), device("b", 2, inp="pull connect tcp://n1:7001"))
    assert len({member["sockets"][0]["link"] for member in members.values()}) == 1
    assert peers(members["b_0"]) == [[]]


def test_a_channel_of_the_same_name_with_a_fixed_address_changes_no_other_member(build):
    fixed = device("monitor", raw="pub bind tcp://*:7001")
    readers = device("view", raw="sub connect tcp://far:7002")
    assert build(readers, fixed) == build(readers) | build(fixed)
    assert build(readers, pipeline(2)) == build(readers) | build(pipeline(2))


@pytest.mark.parametrize(
    "topology",
    [
        pipeline,
        lambda n: device("a", n, x="push bind") + device("b", n, x=spelled("pull", "connect", "wiring=instance")),
    ],
)
def test_more_instances_leave_the_existing_members_equal(build, topology):
    before, after = build(topology(1)), build(device("unrelated"), topology(12))
    assert before == {path: after[path] for path in before}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (device("a", data="pull connect"), r"t.toml:1: a: channel data: nothing binds data"),
        (device("a", data="push bind"), "nothing connects to data"),
        (device("a", data="push bind") + device("b", dta="pull connect"), r"did you mean data\?"),
        (device("a", x="push bind") + device("b", x="sub connect"), "sub socket cannot talk to the push"),
        (device("a", x="push bind ipc://p") + device("b", y="push connect ipc://p"), "cannot talk"),
        (device("a", x="pair bind") + device("b", 2, x="pair connect"), "a: channel x: a pair socket has one peer"),
        (device("a", 2, x="pair bind") + device("b", x="pair connect"), "b: channel x: a pair socket has one peer"),
        (device("a", 3, x="push bind") + device("b", x=spelled("pull", "connect", "count=2")), "2 sub-channels, but 3"),
        (device("a", 3, x="push bind") + device("b", 2, x=spelled("pull", "connect", "wiring=instance")), "2 and 3"),
        (device("a", x="pub bind ipc://p", y="pub bind ipc://p"), "also bound by a"),
        (device("a", x="pub bind tcp://*:0"), "is not an address"),
        (device("a", x="sub connect tcp://*:7001"), "cannot connect to"),
        (device("a", x=spelled("pub", "bind", "linger=soon")), "linger must be a whole number"),
        (device("a", extra='kind = "process"', x="pub bind"), "plain process has no channels"),
        (device("a", 1) + device("a_0"), "same path"),
        (device("a", command=""), "command is empty"),
        (device("a", command=r"p \u0000"), "NUL"),
        (device("a", extra='env."A=B" = 1'), "cannot name an environment variable"),
        (device("a", extra='node = "n["'), "not a regular expression"),
        (device("a", 2, "minimum = 3"), "minimum of 3 is more than its 2"),
        (device("a", 0), "has no devices"),
        (device("a", 100_000) + device("b"), "100,001 devices; the limit is 100,000"),
        (device("a", 1500, x="push bind") + device("b", 1500, x="pull connect"), "the limit is 1,000,000"),
        (device("a", 100_000, command="p" * 1000), "limit of 64 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_topology_that_cannot_work_is_refused_with_the_cause(define, text, message):
    definition = define(text)
    with pytest.raises(UsageError, match=message):
        expand(definition)


@pytest.mark.parametrize("change", [{"program": 9}, {"program": None}, {"count": "many"}, {"path": "a b"}])
def test_a_definition_that_no_reader_would_make_is_refused(define, change):
    definition = define(pipeline(2))
    definition["families"][0].update(change)
    with pytest.raises(UsageError):
        expand(definition)


def test_a_drawing_collapses_instances_and_follows_the_data(build):
    members = build(pipeline(4), device("stage_2"), device("tap", x="sub connect tcp://far:7001"))
    assert draw(list(members.values()), "text").splitlines() == [
        "sampler -> processor x4: raw (push/pull)",
        "processor x4 -> sink: cooked (push/pull)",
        "tcp://far:7001 -> tap: x (sub)",
        "stage_2",
    ]


def test_dot_escapes_names(build):
    members = build(device("'a\"\\'", x="rep bind"), device("b", x="req connect"))
    assert r'"b" -> "a\"\\" [label="x (req/rep)", dir=both];' in draw(list(members.values()), "dot")
