import pytest

from controlplane import settings
from controlplane.client.spec import Origin
from controlplane.errors import UsageError


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CPLANE_HOME", str(tmp_path))
    monkeypatch.delenv("CPLANE_BROKER", raising=False)
    monkeypatch.delenv("CPLANE_PATIENCE", raising=False)
    monkeypatch.setattr(settings, "MACHINE_FILE", str(tmp_path / "machine.toml"))
    return tmp_path / "settings.toml"


def test_the_flag_beats_the_environment_which_beats_the_user_who_beats_the_machine(user_file, monkeypatch):
    assert settings.load() == (None, 30, None)
    user_file.with_name("machine.toml").write_text('broker = "unix:machine"\npatience = "1m"\nrouting = "Direct"')
    assert settings.load() == ("unix:machine", 60, "direct")
    user_file.write_text('broker = "unix:user"')
    assert settings.load() == ("unix:user", 60, "direct")
    monkeypatch.setenv("CPLANE_BROKER", "unix:environment")
    assert settings.load().broker == "unix:environment"
    assert settings.load("unix:flag").broker == "unix:flag"


def test_without_a_home_the_xdg_folders_serve(monkeypatch):
    monkeypatch.delenv("CPLANE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative, so invalid")
    assert settings.home() == "/state/controlplane"
    assert settings.user_file() == "/home/me/.config/controlplane/settings.toml"


def test_a_file_may_list_the_brokers_urls_but_not_with_a_gateway(user_file):
    user_file.write_text('broker = ["amqp://a", "amqp://b"]')
    assert settings.load().broker == "amqp://a;amqp://b"
    user_file.write_text('broker = ["unix:x", "amqp://me:hunter2@b"]')
    with pytest.raises(UsageError, match="cannot be one of a list") as raised:
        settings.load()
    assert "hunter2" not in str(raised.value)


def test_no_login_of_a_list_or_of_an_overridden_broker_goes_into_a_job(user_file, monkeypatch):
    secret = {"CPLANE_BROKER": "amqp://me:old@x", "A": "-b amqp://me:p%2Fw@z", "B": "me:two@c", "C": "p/w", "D": "old"}
    harmless = {"E": "me@example.org", "F": "me", "G": "twofold", "H": ""}
    for name, value in {**secret, **harmless}.items():
        monkeypatch.setenv(name, value)
    sent = Origin(settings.load("amqp://me:p%2Fw@a,b;amqp://me:two@c,amqp://me:me@d;amqp://me@e")).environment
    assert sent.keys() & {*secret, *harmless} == harmless.keys()


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(user_file):
    user_file.write_bytes(b'\xef\xbb\xbf\r\n# mine\r\nBroker = " unix:x "\r\n\r\n')
    assert settings.load().broker == "unix:x"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"broker = amqp://me:hunter2@host", "line 1"),
        (b'brokr = "amqp://me:hunter2@host"', "no setting 'brokr'"),
        (b'[cluster]\nbroker = "x"', "no setting 'cluster'"),
        (b'broker = "a"\nBROKER = "b"', "set twice"),
        (b'broker = ""', "not empty"),
        (b"broker = []", "not empty"),
        (b'broker = ["amqp://me:hunter2@host", 5]', "must be text"),
        (b'patience = "soon"', "not a time"),
        ('broker = "x"'.encode("utf-16"), "not UTF-8"),
        (b"broker = " + b"[" * 20000, "not valid"),
        (b"#" * 100_000, "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_wrong_is_named_with_the_cause(user_file, content, words):
    user_file.write_bytes(content)
    with pytest.raises(UsageError, match=words) as raised:
        settings.load()
    assert str(user_file) in str(raised.value)
    assert "hunter2" not in str(raised.value)
