"""What two Unix users can and cannot do to each other, and where secrets may not appear."""

import json
import os
import subprocess

import pytest

from controlplane import Client, Refused, Unreachable
from deployment.conftest import SHARED_GROUP, UNIX_USERS
from support.broker import wait_until

ROOT = {"chdir": "/"}


@pytest.fixture(params=["gateway", "own account"])
def users(request, site):
    connect = site.client_of if request.param == "gateway" else lambda user: Client(site.rabbit.account_url(user))
    with connect("ann") as ann, connect("ben") as ben:
        yield ann, ben


def test_one_user_cannot_act_on_or_read_anothers_job(site, users):
    ann, ben = users
    job = ann.submit(["sh", "-c", "echo private; sleep 600", "an-argument"], env={"TOKEN": "a-value"}, **ROOT)
    site.wait_for_output(job, "private")
    (node,) = ann.show(job).job.nodes
    request = {"node": node, "owner": "ann", "allocation": 1, "offset": 0}
    for attempt in (
        lambda: ben.cancel(job),
        lambda: ben.signal(job, "KILL"),
        lambda: ben.hold(job),
        lambda: ben.rerun(job),
        lambda: list(ben.logs(job)),
        lambda: ben.drain(node),
        lambda: ben.backup(site.folder / "stolen"),
        lambda: ben.session.call({"type": "output.read", **request, "limit": 100}),
        lambda: ben.session.call({"type": "input.write", **request, "data": b"x", "last": True}),
    ):
        with pytest.raises(Refused, match="admin"):
            attempt()
    seen = repr([ben.show(job), ben.jobs(), list(ben.events())])
    assert "'ann'" in seen and not any(secret in seen for secret in ("private", "an-argument", "a-value"))
    ann.cancel(job)


def test_a_task_has_its_owners_ids_and_no_more_rights(site, users):
    ann, ben = users
    assert ann.run(["sh", "-c", "id -u; id -G"], **ROOT).stdout.split() == [b"61001", b"61001", b"%d" % SHARED_GROUP]
    assert ben.run(["id", "-G"], **ROOT).stdout == b"%d\n" % UNIX_USERS["ben"]
    agent = site.daemons["n1"].pid
    for path in (site.settings_of("node.n1")["CPLANE_SETTINGS"], site.site / "cluster.json", f"/proc/{agent}/environ"):
        assert b"Permission denied" in ann.run(["cat", path], **ROOT).stderr


def test_output_goes_nowhere_that_its_owner_could_not_write(site, users, request):
    ann, _ = users
    own, precious = (site.folder / f"{name}-{request.node.callspec.id}" for name in ("own", "precious"))
    own.mkdir()
    os.chown(own, UNIX_USERS["ann"], -1)
    precious.write_text("ben's")
    os.chown(precious, UNIX_USERS["ben"], -1)
    (own / "link").symlink_to(precious)
    for target in (precious, own / "link"):
        ended = ann.run(["echo", "overwritten"], output=target, **ROOT).job
        assert (ended.reason, precious.read_text()) == ("bad_output", "ben's")
    assert ann.run(["echo"], output=own / "out", **ROOT).exit_code == 0


def test_ranks_and_devices_work_under_the_least_permissions(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    with site.client_of("ann") as ann:
        done = ann.run(["sh", "-c", "echo $CPLANE_NODE"], nodes=2, **ROOT)
        assert sorted(done.stdout.split()) == [b"n1", b"n2"]
        (site.folder / "plain.toml").write_text('[devices.a]\ncommand = "sleep 600"\nkind = "process"\ncount = 6\n')
        topology = ann.topologies.up(site.folder / "plain.toml")
        topology.configure()
        assert topology.start().state == "RUNNING"
        topology.down()


@pytest.mark.parametrize("command", ["status", "agent"])
def test_a_certificate_for_another_host_or_from_another_authority_is_refused(site, tmp_path, command):
    site.ok("admin", "init", "--dir", tmp_path / "other")
    url = site.rabbit.account_url("node.spare")
    wrong = {
        "mismatch": url.replace("127.0.0.1", "127.0.0.2"),
        "certificate verify failed": f"{url.partition('=')[0]}={tmp_path}/other/broker/ca.pem",
    }
    for words, broker in wrong.items():
        process = site.popen(command, env={"CPLANE_BROKER": broker, "CPLANE_HOME": str(tmp_path)})
        assert words in next(line for line in process.stderr if "cannot reach" in line)
        process.kill()


def test_an_account_is_added_to_and_revoked_on_the_running_broker(site):
    (folder,) = site.ok("admin", "add-user", "visitor").split()
    watcher = site.popen("events", "-f", env={"CPLANE_SETTINGS": f"{folder}/settings.toml"})
    assert "manager.boot" in watcher.stdout.readline()
    old = site.rabbit.account_url("visitor").replace(folder, f"{site.site}/accounts/ann")
    site.ok("admin", "revoke", "visitor")
    assert watcher.wait(30) and not os.path.exists(folder)
    site.ok("admin", "add-user", "visitor")
    with Client(old) as revoked, pytest.raises((Refused, Unreachable), match="password"):
        revoked.status()
    assert site.cplane("status", env=site.settings_of("visitor")).returncode == 0


def test_names_stay_text_and_no_password_shows_anywhere(site):
    name = "a.#.*\n\x1b[2J"
    as_ann = {"env": site.settings_of("ann"), "cwd": "/"}
    environment = site.ok("run", "-J", name, "sh", "-c", "env; ps -e -o args", **as_ann)
    site.client.drain("n2", name)
    tables = [site.ok(*words, **as_ann) for words in (["jobs", "-a"], ["nodes"], ["events"], ["status"])]
    site.client.resume("n2")
    assert all(r"a.#.*\n\x1b[2J" in table for table in tables[:2])
    wait_until(lambda: "node.drain_lifted" in site.log("manager"), "the log")
    logs = [path.read_text() for path in (*site.home.glob("*.log"), *site.rabbit.folder.glob("log/*.log"))]
    arguments = subprocess.run(["ps", "-e", "-ww", "-o", "args"], capture_output=True, text=True).stdout
    passwords = [each["password"] for each in json.loads((site.site / "cluster.json").read_text())["accounts"].values()]
    assert "CPLANE_RANK=0" in environment and "CPLANE_SETTINGS" not in environment
    for text in (environment, arguments, *tables, *logs, (site.site / "broker/definitions.json").read_text()):
        assert not any(password in text for password in passwords if password)
    assert not any("\x1b" in text for text in (*tables, site.log("manager"), site.log("n1")))
