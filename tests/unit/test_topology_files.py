"""Reading TOML, DDS XML and FairMQ JSON."""

import json
import os
from pathlib import Path

import pytest

from controlplane.errors import UsageError
from controlplane.topology.expand import expand, runnable_or_raise
from controlplane.topology.files import load
from controlplane.topology.source import MAX_FILE_BYTES
from controlplane_schemas import limits

EXAMPLES = Path(os.environ.get("CPLANE_TEST_TOPOLOGIES", ""))

TOML = """
[devices.source]
command = "prog 'two words' {index} {other}"
channels.out = "push bind"
properties = { rate = 1.5, on = true, deep.key = "{index}" }

[devices.worker]
command = ["prog", 7]
count = 2
env.SLOT = "s{index}"
channels.in = { type = "pull", method = "connect", link = "out", rcvBufSize = 5 }
"""

XML = """<?xml version="1.0"?>
<topology name="lab">
  <var name="lanes" value="2"/>
  <property name="fmqchan_hits" scope="collection"/>
  <declrequirement name="odc_nmin_Lane" type="custom" value="1"/>
  <declrequirement name="odc_expendable_fit" type="custom" value="true"/>
  <declrequirement name="apart" type="maxinstances" value="1"/>
  <declrequirement name="rack" type="hostname" value="r[0-9]+"/>
  <declrequirement name="card" type="gpu" value="any"/>
  <declrequirement name="cplane_kind_log" type="custom" value="process"/>
  <decltask name="Read"><exe>read -P odc --lane %collectionIndex% --channel-config hits:type=push,method=bind</exe>
  </decltask>
  <decltask name="Fit">
    <exe>fit --channel-config name=hits,type=pull,method=connect --id f%taskIndex%</exe>
    <env reachable="false">setup.sh</env>
    <requirements><name>odc_expendable_fit</name></requirements>
  </decltask>
  <decltask name="Log"><exe>log</exe><requirements><name>cplane_kind_log</name></requirements></decltask>
  <declcollection name="Lane">
    <requirements><name>odc_nmin_Lane</name><name>apart</name><name>rack</name><name>card</name></requirements>
    <tasks><name>Read</name><name n="2">Fit</name><name>Fit</name></tasks>
  </declcollection>
  <main name="main">
    <task>Log</task>
    <group name="Farm" n="${lanes}"><collection>Lane</collection></group>
  </main>
</topology>
"""

JSON = """{"fairMQOptions": {"devices": [
  {"id": "left", "channels": [{"name": "x", "type": "push", "method": "bind", "linger": 3,
    "sockets": [{"address": "tcp://*:7001"}, {"address": "ipc://x", "linger": 4}]}]},
  {"key": "right", "channels": [
    {"name": "x", "type": "pull", "method": "connect", "address": "tcp://localhost:7001"}]}
]}}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="lab.toml", **variables):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(tmp_path / name), variables)

    return read


def by_path(loaded):
    return {member["path"]: member for member in expand(loaded.definition)}


def test_toml_gives_commands_properties_and_numbered_instances(read):
    loaded = read(TOML)
    members = by_path(loaded)
    assert (loaded.definition["name"], loaded.notes) == ("lab", [])
    assert list(members) == ["source", "worker_0", "worker_1"]
    assert members["source"]["argv"] == ["prog", "two words", "0", "{other}"]
    assert members["source"]["properties"] == {"rate": "1.5", "on": "true", "deep.key": "0"}
    assert (members["worker_1"]["argv"], members["worker_1"]["env"]) == (["prog", "7"], {"SLOT": "s1"})
    (socket,) = members["worker_1"]["sockets"]
    assert (socket["peers"], socket["options"]) == (["source out 0"], {"rcvBufSize": "5"})


@pytest.mark.parametrize("text", [TOML, XML, JSON], ids=["toml", "xml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(read, text, encoding):
    untidy = ("\n" + text).replace("\n", " \r\n\r\n").replace("method", "METHOD").replace("push", "Push")
    assert by_path(read(untidy.encode(encoding), "lab.txt")) == by_path(read(text))


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (TOML, "count", "cuont", r"lab.toml:9: devices.worker: unknown key 'cuont'; did you mean count\?"),
        (TOML, "count = 2", "count = -2", r":9: devices.worker.count: '-2' is not a whole number"),
        (TOML, "count = 2", "count = @N@", r":9: @N@ has no value; pass --var N=VALUE"),
        (TOML, "count = 2", "count 2", r":9: not valid TOML"),
        (TOML, "rcvBufSize", "rcvBuf", r":11: .*did you mean rcvBufSize\?"),
        (TOML, "push bind", "psuh bind", r":4: .*did you mean push\?"),
        (TOML, "push bind", "push", r":4: .*needs a method"),
        (TOML, "words'", "words", r":3: .*no closing quotation"),
        (TOML, "channels.out", 'channels."o t"', r":2: name 'o t': must be 1 to 64 letters"),
        (XML, "<task>Log", "<task>Lgo", r":24: no <decltask> is named 'Lgo'; did you mean Log\?"),
        (XML, "<exe>log</exe>", "<exec>log</exec>", r":18: unknown element .*did you mean exe\?"),
        (XML, "</main>", "", r":27: not valid XML: mismatched tag"),
        (XML, 'value="2"', 'value="@LANES@"', r":25: .*@LANES@ has no value; pass --var LANES=VALUE"),
        (XML, 'value="2"', 'value="${lanes}"', r":25: \$\{lanes\} refers to itself"),
        (XML, "<topology ", '<!DOCTYPE t [<!ENTITY a "b">]><topology ', r":2: .*no DOCTYPE"),
        (XML, "<collection>", "<group name='g'/><collection>", r":25: unknown element in <group>"),
        (XML, "hits:type", "hits:typ", r":11: unknown key 'typ'; did you mean type\?"),
        (JSON, '"linger": 4', '"lingr": 4', r":3: unknown key 'lingr'; did you mean linger\?"),
        (JSON, '"linger": 4', '"linger": 4, "linger": 5', r":3: .*a key twice"),
        (JSON, '"key": "right",', '"key": "right"', r":4: not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_reported_with_its_line_and_cause(read, text, old, new, message):
    with pytest.raises(UsageError, match=message):
        read(text.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no devices"),
        ("devices = 0x" + "f" * 5000, "not valid TOML"),
        (b"\nname = '\xe9'", ":2: this is not UTF-8"),
        ("a = " + "[" * 10_000, "nested too deeply"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("a." * 10_000 + "a = 1", "more than 16 parts"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_no_topology_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_missing_or_huge_file_is_refused(read, tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load(str(tmp_path / "absent.toml"))
    with pytest.raises(UsageError, match="limit of 16 MiB"):
        read(b" " * (MAX_FILE_BYTES + 1))


def test_a_pasted_no_break_space_separates_words(read):
    assert by_path(read(XML.replace(" --", "\N{NO-BREAK SPACE}--"))) == by_path(read(XML))


def test_the_extension_names_the_format_when_the_content_does_not(read):
    with pytest.raises(UsageError, match=":1: not valid JSON"):
        read("// channels\n" + JSON, "lab.json")


def test_variables_that_multiply_are_refused(read):
    chain = "".join(f'<var name="v{n + 1}" value="{f"${{v{n}}}" * 20}"/>' for n in range(12))
    with pytest.raises(UsageError, match="variables add more than"):
        read(XML.replace("<main", f'<var name="v0" value="lol"/>{chain}<main').replace(">log<", ">${v12}<"))


def test_dds_gives_runtime_paths_indices_and_requirements(read):
    loaded = read(XML)
    members = by_path(loaded)
    lanes = [f"main/Farm/Lane_{n}/{task}" for n in (0, 1) for task in ("Read_0", "Fit_0", "Fit_1", "Fit_2")]
    assert list(members) == ["main/Log_0", *lanes]
    assert members["main/Log_0"]["kind"] == "process"
    assert members["main/Farm/Lane_1/Read_0"]["argv"] == ["read", "--lane", "1"]
    fit = members["main/Farm/Lane_1/Fit_2"]
    assert (fit["kind"], fit["argv"], fit["expendable"]) == ("fairmq", ["fit", "--id", "f2"], True)
    assert (fit["unit"], fit["family"]) == ("main/Farm/Lane_1", "main/Farm/Lane")
    assert (fit["minimum"], fit["per_node"], fit["node"]) == (1, 1, "r[0-9]+")
    assert (fit["env"]["DDS_TASK_INDEX"], fit["env"]["DDS_TASK_PATH"]) == ("2", fit["path"])
    assert fit["sockets"][0]["peers"] == ["main/Farm/Lane_1/Read_0 hits 0"]
    assert any(":9: the gpu requirement card has no effect" in note for note in loaded.notes)


def test_a_variable_overrides_a_dds_var_and_an_unused_one_is_noted(read):
    loaded = read(XML, lanes="3", lames="1")
    assert len(by_path(loaded)) == 13
    assert [note.split()[-1] for note in loaded.notes if "does not use" in note] == ["lames"]


def test_an_env_script_is_passed_on_if_it_exists_and_noted_if_not(read, tmp_path):
    assert any("<env> script is not used" in note for note in read(XML).notes)
    (tmp_path / "setup.sh").touch()
    assert by_path(read(XML))["main/Farm/Lane_0/Fit_0"]["env"]["CPLANE_ENV_SCRIPT"] == str(tmp_path / "setup.sh")


def test_fairmq_json_alone_can_be_checked_but_not_started(read):
    loaded = read(JSON, "channels.json")
    left, right = by_path(loaded).values()
    assert [socket["options"] for socket in left["sockets"]] == [{"linger": "3"}, {"linger": "4"}]
    assert left["sockets"][0]["link"] == right["sockets"][0]["link"] != left["sockets"][1]["link"]
    with pytest.raises(UsageError, match="channels but no programs"):
        runnable_or_raise(loaded.definition)


@pytest.mark.parametrize(
    "keys",
    [
        'command = "p --id left"\nmq_config = "c.json"',
        'command = "p --id left --mq-config c.json -P dds"',
        'command = "p --mq-config=c.json --config-key left --id left"',
    ],
)
def test_a_device_takes_its_channels_from_an_mq_config_file(read, tmp_path, keys):
    (tmp_path / "c.json").write_text(JSON)
    member = by_path(read(f'[devices.a]\nkind = "fairmq"\n{keys}'))["a"]
    assert member["argv"] == ["p", "--id", "left"]
    assert [socket["bind"] for socket in member["sockets"]] == [["tcp://*:7001"], ["ipc://x"]]


def test_each_address_of_a_channel_config_is_a_sub_channel(read):
    text = '[devices.a]\ncommand = "p"\nchannels.x = "type=pub,method=bind,address=ipc://a,address=ipc://b"'
    assert [socket["bind"] for socket in by_path(read(text))["a"]["sockets"]] == [["ipc://a"], ["ipc://b"]]


@pytest.mark.skipif(not EXAMPLES.name, reason="set CPLANE_TEST_TOPOLOGIES to a folder of FairMQ's and ODC's examples")
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("ex-dds-topology.xml", 12),
        ("ex-n-m-topology.xml", 8),
        ("ex-n-m-pair-topology.xml", 8),
        ("ex-1-n-1.json", 3),
        ("ex-multipart-multiple-endpoints.json", 3),
        ("ex-epn.xml", 11_167),
        ("ex-topo-groupname-crashing.xml.in", 10),
        ("ex-topo-groupname-crashing-expendable-task.xml.in", 10),
    ],
)
def test_the_examples_of_fairmq_and_odc_load(name, count):
    definition = load(str(EXAMPLES / name), {"ODC_VAR_EXAMPLE_N": "4"}).definition
    sent = json.dumps(definition)
    assert len(sent) < limits.MAX_COMMAND_BYTES / 10
    assert len(expand(json.loads(sent))) == count
