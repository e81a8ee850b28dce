"""`cplane admin`, with no broker."""

import json
import stat

import pytest


@pytest.fixture
def admin(fresh, tmp_path):
    fresh.ok("admin", "init", "--host", "head.example", "--host", "::1", "--ctl", "false", cwd=tmp_path, umask=0)
    return lambda *words: fresh.cplane("admin", *words, cwd=tmp_path, umask=0)


def test_only_the_machines_client_settings_can_be_read_by_others(admin, tmp_path):
    done = admin("add-node", "n1")
    assert (done.returncode, done.stdout, "when it starts" in done.stderr) == (
        0,
        f"{tmp_path}/cluster/accounts/node.n1\n",
        True,
    )
    modes = {
        str(path.relative_to(tmp_path)): stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("cluster/**/*")
    }
    assert {name for name, mode in modes.items() if mode not in (0o600, 0o700)} == {"cluster/settings.toml"}
    assert "listeners.tcp = none" in (tmp_path / "cluster/broker/rabbitmq.conf").read_text()
    assert "@head.example:5671,[::1]:5671/" in (tmp_path / "cluster/accounts/node.n1/settings.toml").read_text()


def test_repeating_a_command_changes_no_secret_and_no_two_are_alike(admin, tmp_path):
    def secrets():
        record = json.loads((tmp_path / "cluster/cluster.json").read_text())
        return [*record["authority"], *(account["password"] for account in record["accounts"].values())]

    admin("add-user", "ann")
    before = secrets()
    assert [admin(*words).returncode for words in (["add-user", "ann"], ["init", "--host", "new.example"])] == [0, 0]
    assert secrets() == before == list(dict.fromkeys(before))


def test_a_revocation_that_the_broker_has_not_taken_is_a_failure(admin):
    admin("add-user", "ann")
    done = admin("revoke", "ann")
    assert (done.returncode, "old password works until" in done.stderr) == (1, True)
    assert "ann" not in [each["account"] for each in json.loads(admin("list", "--json").stdout)]


@pytest.mark.parametrize(
    "words",
    [
        *(["add-user", name] for name in ("../x", "a#", "a\nb", "node.n1", "cplane.admin", "guest")),
        ["add-node", "a/b"],
        ["init", "--host", "a,DNS:b"],
        ["init", "--dir", "."],
        ["add-user", "ann", "--dir", "elsewhere"],
    ],
)
def test_a_bad_name_or_folder_is_a_usage_error(admin, words):
    done = admin(*words)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_settings_file_that_is_named_and_missing_never_means_the_embedded_cluster(fresh, tmp_path):
    done = fresh.cplane("jobs", env={"CPLANE_SETTINGS": str(tmp_path / "none")})
    assert (done.returncode, "CPLANE_SETTINGS" in done.stderr) == (2, True)
