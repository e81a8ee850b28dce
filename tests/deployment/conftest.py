"""A cluster as `cplane admin` makes it: TLS, generated accounts, a gateway, and two Unix users."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from controlplane import Client
from support.broker import PrivateBroker, require, wait_until
from support.cluster import CPLANE, Cluster

UNIX_USERS = {"ann": 61001, "ben": 61002}
SHARED_GROUP = 61010


class SecuredBroker(PrivateBroker):
    def __init__(self, folder, site):
        super().__init__(folder)
        self.site = site
        self.ctl_command = shlex.join(["env", *map("=".join, self._environment.items()), "rabbitmqctl"])

    def account_url(self, account):
        folder = self.site / "accounts" / account
        return tomllib.loads((folder / "settings.toml").read_text())["broker"].replace("ca.pem", f"{folder}/ca.pem")

    def _configure(self):
        super()._configure()
        self.url = self.account_url("cplane.manager")
        generated = (self.site / "broker/rabbitmq.conf").read_text()
        # On every loopback address, of which the certificate names one.
        listeners = f"= 127.0.0.1:{self.port}\nlisteners.ssl.other = 127.0.0.2:{self.port}"
        (self.folder / "rabbitmq.conf").write_text(generated.replace(f"= {self.port}", listeners))


class SecuredCluster(Cluster):
    def __init__(self, folder):
        super().__init__(folder / "home", f"unix:{folder}/gateway.sock")
        self.folder, self.site = folder, folder / "site"
        self.rabbit = SecuredBroker(folder / "rabbitmq", self.site)
        self.env["CPLANE_ADMIN_DIR"] = str(self.site)
        del self.env["CPLANE_BROKER"]

    @property
    def client(self):
        self._client = self._client or Client(self.rabbit.account_url("cplane.admin"))
        return self._client

    def settings_of(self, account):
        return {"CPLANE_SETTINGS": f"{self.site}/accounts/{account}/settings.toml"}

    def start_as(self, name, account, *words):
        """The two users exist only in the daemon's own mount namespace."""
        mounts = "; ".join(f"mount --bind {self.folder}/{file} /etc/{file}" for file in ("passwd", "group"))
        command = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh", CPLANE, *words]
        with open(self.home / f"{name}.log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.daemons[name] = subprocess.Popen(command, env=self.env | self.settings_of(account), **streams)

    def client_of(self, user):
        """A socket's peer is whoever connected it."""
        client = Client(self.broker)
        client.session  # noqa: B018
        os.seteuid(UNIX_USERS[user])
        try:
            client.session.connect()
        finally:
            os.seteuid(0)
        return client


@pytest.fixture(scope="package")
def secured():
    can_unshare = shutil.which("unshare") and not subprocess.run(["unshare", "--mount", "true"]).returncode
    if not (os.geteuid() == 0 and can_unshare):
        pytest.skip("needs root and mount namespaces, to have other Unix users")
    require(shutil.which("openssl"), "the openssl command")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        users = "".join(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in UNIX_USERS.items())
        (folder / "passwd").write_text(Path("/etc/passwd").read_text() + users)
        (folder / "group").write_text(f"{Path('/etc/group').read_text()}lab:x:{SHARED_GROUP}:ann\n")
        cluster = SecuredCluster(folder)
        cluster.ok("admin", "init", "--host", "127.0.0.1", "--port", cluster.rabbit.port, "--ctl", "false")
        cluster.ok("admin", "add-node", "n[1-2]", "spare")
        cluster.ok("admin", "add-user", "ann", "ben", "ben.x")
        cluster.ok("admin", "init", "--ctl", cluster.rabbit.ctl_command)
        stack.enter_context(cluster.rabbit)
        stack.enter_context(cluster)
        cluster.start_as("manager", "cplane.manager", "serve", "manager")
        cluster.start_as("controller", "cplane.controller", "serve", "controller")
        cluster.start_as("gateway", "cplane.gateway", "serve", "gateway", "--socket", f"{folder}/gateway.sock")
        for node in ("n1", "n2"):
            cluster.start_as(node, f"node.{node}", "agent", "--cpus", "4", "--address", "127.0.0.1")
        cluster.wait_for_nodes("n1", "n2")
        wait_until(
            lambda: (
                list(cluster.json("health").values()) == ["ok"] * 5 if not cluster.cplane("health").returncode else None
            ),
            "all daemons",
            30,
        )
        yield cluster


@pytest.fixture
def site(secured):
    yield secured
    secured.cancel_all()
