import types
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.bus import rotation as rotations
from controlplane.bus.address import parse_address, parse_addresses
from controlplane.bus.rotation import Rotation
from controlplane.errors import UsageError


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("amqp://head", ("head", 5672, "guest", "guest", "/", False, None)),
        ("amqp://al:pw@head:1234/lab", ("head", 1234, "al", "pw", "lab", False, None)),
        ("amqp://al:@[::1]/%2F", ("::1", 5672, "al", "", "/", False, None)),
        ("amqp://al:p@w@head//", ("head", 5672, "al", "p@w", "/", False, None)),
        ("amqps://head/?cacertfile=/etc/ca.pem", ("head", 5671, "guest", "guest", "/", True, "/etc/ca.pem")),
    ],
)
def test_a_url_gives_its_parts_or_rabbitmqs_defaults(url, expected):
    assert tuple(parse_address(url)) == expected


@given(st.text(min_size=1), st.text(), st.text(min_size=1))
def test_any_account_password_and_virtual_host_can_be_percent_encoded(account, password, vhost):
    address = parse_address("amqp://{}:{}@head/{}".format(*(quote(x, safe="") for x in (account, password, vhost))))
    assert (address.account, address.password, address.vhost) == (account, password, vhost)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "al:secret@head",
        "http://al:secret@head",
        "http://al:secret@head:15672",
        "amqp://al:secret@",
        "amqp://al:secret@head:port",
        "amqp://al:secret@head:70000",
        "amqp://al:secret@head..example",
        "amqp://al:secret@[::1",
        "amqp://al:12/secret@head",
        "amqp://al:12#secret@head",
        "amqp://al:secret@head?heartbeat=1",
        "amqp://al:secret@head?verify",
        "amqp://al:secret@a,,b",
        "amqp://al:secret@a,b:port",
        "amqp://al:secret@a;amqp://b",
        "amqp://al:secret@a;amqp://bo:secret@b",
        "amqp://al:secret@a/one;amqp://al:secret@b/two",
        "amqp://al:secret@a;http://al:secret@b",
        "amqp://al:secret@a;unix:/run/socket",
        "amqp://al:secret,a",
    ],
)
def test_a_bad_url_is_refused_without_being_echoed(url):
    with pytest.raises(UsageError) as raised:
        parse_address(url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "amqp://al:p,w;@a,b:5673,[::1]/lab",
        "amqp://al:p,w;@a, b:5673;[::1],a/lab",
        "amqp://al:p,w;@a/lab;amqp://al:p,w;@b:5673/lab,amqp://al:p,w;@[::1]/lab",
        " amqp://al:p,w;@a,b:5673/lab ;\n AMQP://al:p,w;@[::1]/lab; ",
    ],
)
def test_a_list_is_several_hosts_or_several_urls(text):
    addresses = parse_addresses(text)
    assert [address[:2] for address in addresses] == [("a", 5672), ("b", 5673), ("::1", 5672)]
    assert {address[2:5] for address in addresses} == {("al", "p,w;", "lab")}


def test_each_address_gets_a_short_try_before_any_silent_one_gets_a_long_one(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rotations, "time", clock)
    addresses = parse_addresses("amqp://silent,dead,lost")
    rotation, tried = Rotation(addresses), []
    rotation.move_past(addresses[0])
    for address, timeout in rotation.attempts():
        tried.append((address.host, timeout))
        clock.now += timeout if address.host == "silent" else 0
    assert tried == [("dead", 1), ("lost", 1), ("silent", 1), ("silent", 5)]


def test_an_address_prints_without_its_password():
    address = parse_address("amqp://al:secret@head")
    assert f"{address} {address!r}" == "head:5672 head:5672"


def test_a_missing_certificate_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.pem"):
        parse_address(f"amqps://head?cacertfile={tmp_path}/absent.pem").tls_context()
