"""A cluster's admin folder: one record of its hosts and accounts, and the files that follow from it."""

import contextlib
import fcntl
import json
import os
import pwd
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from typing import TypedDict
from urllib.parse import quote

from controlplane.deployment import certificates
from controlplane.deployment.permissions import VHOST, Account, Kind, definitions
from controlplane.errors import ControlPlaneError, UsageError
from controlplane_agents.runtime.files import load_json, save_text
from controlplane_schemas import names

TLS_PORT = 5671
GATEWAY_SOCKET = "/run/cplane/gateway.sock"
_COMPOSE_HOST = "broker"
_RECORD = "cluster.json"
_CTL_SECONDS = 60
_OWN_ACCOUNTS: dict[str, Kind] = {
    names.MANAGER_ACCOUNT: "manager",
    names.CONTROLLER_ACCOUNT: "controller",
    names.GATEWAY_ACCOUNT: "gateway",
    names.ADMIN_ACCOUNT: "user",
}


class Record(TypedDict):
    format: int
    hosts: list[str]
    port: int
    ctl: list[str]
    """The command that reaches the broker's rabbitmqctl."""
    authority: list[str]
    accounts: dict[str, Account]


class NotTold(ControlPlaneError):
    """The files are written, but the running broker has not taken the change."""


class Site:
    def __init__(self, folder: str, record: Record) -> None:
        self.folder = folder
        self.record = record

    def folder_of(self, account: str) -> str:
        return os.path.join(self.folder, "accounts", account)

    def add(self, name: str, kind: Kind) -> None:
        """One that exists keeps its password."""
        if not (known := self.record["accounts"].get(name)) or known["password"] is None:
            self.record["accounts"][name] = {
                "kind": kind,
                "password": secrets.token_hex(24),
                "salt": secrets.token_hex(4),
            }

    def revoke(self, name: str) -> None:
        if name not in self.record["accounts"]:
            raise ControlPlaneError(f"there is no account {name[:80]}; see `cplane admin list`")
        self.record["accounts"][name]["password"] = None
        if name in _OWN_ACCOUNTS:
            self.add(name, _OWN_ACCOUNTS[name])

    def _write(self, name: str, text: str, mode: int = 0o600, folder_mode: int = 0o700) -> None:
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), folder_mode, exist_ok=True)
        save_text(path, text, mode)

    def issue_certificate(self) -> None:
        hosts = dict.fromkeys([*self.record["hosts"], _COMPOSE_HOST, "localhost", "127.0.0.1"])
        server = certificates.server_certificate(certificates.Signed(*self.record["authority"]), list(hosts))
        self._write("broker/server.pem", server.certificate)
        self._write("broker/server.key", server.key)

    def save(self) -> None:
        record = self.record
        self._write(_RECORD, json.dumps(record, indent=1))
        self._write("settings.toml", f'broker = "unix:{GATEWAY_SOCKET}"\n', 0o644)
        self._write("broker/ca.pem", record["authority"][0])
        self._write("broker/definitions.json", json.dumps(definitions(record["accounts"]), indent=1))
        self._write("broker/rabbitmq.conf", _broker_settings(os.path.join(self.folder, "broker"), record["port"]))
        with contextlib.suppress(KeyError, PermissionError):  # A broker on this machine reads them in place.
            broker = pwd.getpwnam("rabbitmq")
            for entry in (os.path.join(self.folder, "broker"), *os.scandir(os.path.join(self.folder, "broker"))):
                os.chown(entry, broker.pw_uid, broker.pw_gid, follow_symlinks=False)
        os.makedirs(self.folder_of(""), 0o700, exist_ok=True)
        for name, account in record["accounts"].items():
            if account["password"] is None:
                shutil.rmtree(self.folder_of(name), ignore_errors=True)
                continue
            self._write(f"accounts/{name}/ca.pem", record["authority"][0])
            for file, hosts in (("settings.toml", record["hosts"]), ("compose.toml", [_COMPOSE_HOST])):
                where = ",".join(f"{f'[{host}]' if ':' in host else host}:{record['port']}" for host in hosts)
                url = f"amqps://{quote(name, safe='')}:{account['password']}@{where}/{VHOST}?cacertfile=ca.pem"
                self._write(f"accounts/{name}/{file}", f'broker = "{url}"\n')

    def tell_broker(self, disconnect: str | None = None) -> None:
        """By the file's name: RabbitMQ 4.0's rabbitmqctl hangs on definitions from its standard input."""
        self._ctl("import_definitions", os.path.join(self.folder, "broker", "definitions.json"))
        if disconnect:
            self._ctl("close_all_user_connections", disconnect, "its password was revoked")

    def _ctl(self, *words: str) -> None:
        command = self.record["ctl"]
        try:
            done = subprocess.run([*command, *words], input="", capture_output=True, text=True, timeout=_CTL_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NotTold(f"{command[0]}: {getattr(error, 'strerror', None) or 'it does not answer'}") from None
        if done.returncode:
            cause = next(iter((done.stderr or done.stdout).strip().splitlines()), f"exit code {done.returncode}")
            raise NotTold(f"{command[0]}: {cause[:160]}")


def _broker_settings(folder: str, port: int) -> str:
    settings = {
        "listeners.tcp": "none",
        "listeners.ssl.default": port,
        "ssl_options.cacertfile": f"{folder}/ca.pem",
        "ssl_options.certfile": f"{folder}/server.pem",
        "ssl_options.keyfile": f"{folder}/server.key",
        "ssl_options.verify": "verify_none",
        "ssl_options.fail_if_no_peer_cert": "false",
        "load_definitions": f"{folder}/definitions.json",
    }
    return "".join(f"{name} = {value}\n" for name, value in settings.items())


@contextlib.contextmanager
def opened(folder: str, new_hosts: list[str] | None = None) -> Iterator[Site]:
    """With `new_hosts`, it is made if it is not there."""
    folder = os.path.abspath(folder)
    record_file = os.path.join(folder, _RECORD)
    if not os.path.exists(record_file):
        if new_hosts is None:
            raise UsageError(f"{folder} holds no cluster; run `cplane admin init`, or name its folder with --dir")
        if os.path.isdir(folder) and set(os.listdir(folder)) - {"lock"}:
            raise UsageError(f"{folder} is not empty; give the cluster's secrets a folder of their own")
        os.makedirs(folder, 0o755, exist_ok=True)
    with open(os.open(os.path.join(folder, "lock"), os.O_CREAT | os.O_RDWR, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            record = load_json(record_file)
        except ValueError as error:
            raise ControlPlaneError(f"{record_file} is damaged: {error}; restore it from a copy") from None
        site = Site(folder, record or _new_record(new_hosts or []))
        for name, kind in _OWN_ACCOUNTS.items():
            site.add(name, kind)
        yield site


def _new_record(hosts: list[str]) -> Record:
    authority = list(certificates.new_authority())
    return {
        "format": 1,
        "hosts": hosts,
        "port": TLS_PORT,
        "ctl": ["rabbitmqctl"],
        "authority": authority,
        "accounts": {},
    }
