"""RabbitMQ for tests: a private node on loopback, or the one that CPLANE_TEST_BROKER names."""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

import amqp
import psutil
import pytest

from controlplane.bus.address import parse_address
from controlplane_schemas import routes

ACCOUNTS = ("alice", "bob", "node.n1", "node.n2")
"""A private node has these besides guest. Each one's password is its name."""

_BOOT_SECONDS = 90
_STOP_SECONDS = 30
_PORTS = 8  # AMQP, epmd, the node's distribution port, and the rest for rabbitmqctl.
_LIMITS = {
    "disk": ("set_disk_free_limit", "1000000GB", "50MB"),
    "memory": ("set_vm_memory_high_watermark", "0", "0.4"),
}


def require(condition, what):
    """Skip for want of `what`, which says what to install. CI must have everything, so there it fails."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def wait_until(condition, what, seconds=10):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


def server_path():
    """A PATH for RabbitMQ and its Erlang. CPLANE_TEST_RABBITMQ names an installation's folder, such as conda's."""
    usual = os.environ.get("PATH", os.defpath)
    if prefix := os.environ.get("CPLANE_TEST_RABBITMQ"):
        chosen = ":".join(os.path.abspath(f"{prefix}/{each}") for each in ("lib/rabbitmq/sbin", "sbin", "bin"))
        assert shutil.which("rabbitmq-server", path=chosen), f"CPLANE_TEST_RABBITMQ: no RabbitMQ in {prefix}"
        return f"{chosen}:{usual}"
    return f"/usr/lib/rabbitmq/bin:{usual}"  # Debian's copy on PATH is a wrapper that switches user.


class Broker:
    """A broker that is already running."""

    def __init__(self, url):
        self.url = url

    def url_for(self, account, password=None, vhost=None):
        address = parse_address(self.url)
        scheme = "amqps" if address.tls else "amqp"
        host = f"[{address.host}]" if ":" in address.host else address.host
        login = f"{quote(account, safe='')}:{quote(password or account, safe='')}"
        query = "".join(self.url.partition("?")[1:])
        return f"{scheme}://{login}@{host}:{address.port}/{quote(vhost or address.vhost, safe='')}{query}"

    def account_url(self, account):
        """The URL for one of ACCOUNTS. The test is skipped on a broker that lacks it."""
        url = self.url_for(account)
        try:
            with self.channel(url):
                return url
        except (amqp.AccessRefused, amqp.NotAllowed):
            require(False, f"the broker account {account!r}, with its name as its password")

    @contextlib.contextmanager
    def channel(self, url=None):
        """A plain py-amqp channel, for what the Bus does not offer."""
        address = parse_address(url or self.url)
        connection = amqp.Connection(
            host=f"[{address.host}]:{address.port}" if ":" in address.host else f"{address.host}:{address.port}",
            userid=address.account,
            password=address.password,
            virtual_host=address.vhost,
            ssl=address.tls and {"server_hostname": address.host, "ca_certs": address.ca_file},
            connect_timeout=10,
        )
        try:
            connection.connect()
            try:
                yield connection.channel()
            except amqp.ChannelError:
                connection.close()  # Only then is it known that its exclusive queues have gone.
                raise
            connection.close()
        finally:
            connection.collect()

    def clean(self):
        """Remove all that a manager declares. Every other queue is exclusive, and goes with its connection."""
        # Holding the leader's lock keeps this from wiping a cluster that is in use.
        wait_until(self._wipe_unless_led, "the manager that is running on the test broker to leave")

    def _wipe_unless_led(self):
        with contextlib.suppress(amqp.ResourceLocked), self.channel() as channel:
            channel.queue_declare(routes.MANAGER_QUEUE, exclusive=True)
            for exchange in routes.EXCHANGES:
                channel.exchange_delete(exchange)
            for queue in (routes.JOURNAL, routes.DEAD, routes.MANAGER_QUEUE):
                channel.queue_delete(queue)
            return True
        return False


class PrivateBroker(Broker):
    """A node of the test's own. It keeps its ports and its data from one `start` to the next."""

    def __init__(self, folder, host="127.0.0.1", epmd_port=None):
        """The nodes of a cluster share an `epmd_port`, on which somebody else runs epmd."""
        programs = shutil.which("rabbitmq-server", path=server_path())
        require(programs, "RabbitMQ: `apt install rabbitmq-server`, or set CPLANE_TEST_BROKER")
        self.folder = Path(folder)
        self.port = free_ports(_PORTS)
        self.address = f"{host}:{self.port}"
        self.name = f"test{self.port}@localhost"
        self.settings = {"listeners.tcp.default": self.address, "loopback_users": "none"}
        super().__init__(f"amqp://guest:guest@{self.address}/%2F")
        self._runs_epmd = epmd_port is None
        self._passwords = {name: name for name in ("guest", *ACCOUNTS)}
        self._server = self._epmd = None
        self._environment = {
            "PATH": server_path(),
            "HOME": str(self.folder),  # For the Erlang cookie.
            "LANG": "C.UTF-8",
            # Without this, Erlang would start an epmd of its own that outlives the node.
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_CRASH_DUMP_SECONDS": "0",
            "ERL_EPMD_PORT": str(epmd_port or self.port + 1),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self.port + 2),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(self.port + 3),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(self.port + _PORTS - 1),
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Return once the node takes logins."""
        assert self._server is None, "it is already running"
        self._configure()
        try:
            self._epmd = self.spawn_epmd() if self._runs_epmd else None
            self._server = self._spawn("rabbitmq-server")
            wait_until(self._is_ready, "RabbitMQ to boot", _BOOT_SECONDS)
        except BaseException:
            self.kill()
            raise

    def spawn_epmd(self):
        return self._spawn("epmd", "-address", "127.0.0.1", "-port", self._environment["ERL_EPMD_PORT"])

    def stop(self):
        """Shut down cleanly."""
        self._end(gently=True)

    def kill(self):
        """Crash, as with kill -9."""
        self._end(gently=False)

    def wipe(self):
        """Crash, and lose the disk."""
        self.kill()
        shutil.rmtree(self.folder / "data")

    def send_signal(self, number):
        for process in (*(root := psutil.Process(self._server.pid)).children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextlib.contextmanager
    def alarm(self, resource):
        """A real one, from a limit on "disk" or "memory" that no machine meets."""
        command, impossible, usual = _LIMITS[resource]
        self.ctl(command, impossible)
        try:
            wait_until(lambda: resource in self.ctl("eval", "rabbit_alarm:get_alarms()."), "the alarm", 30)
            yield
        finally:
            self.ctl(command, usual)

    def queues(self, *columns):
        """By name."""
        rows = json.loads(self.ctl("list_queues", "name", *columns, "--formatter", "json"))
        return {row["name"]: row for row in rows}

    def ctl(self, *arguments):
        """The output of rabbitmqctl. A call takes about a second."""
        done = subprocess.run(
            ["rabbitmqctl", *arguments], env=self._environment, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def add_account(self, name, password=None):
        """Give `name` full permissions, and return its URL. This costs nothing before `start`."""
        self._passwords[name] = password or name
        if self._server:
            self.ctl("add_user", name, self._passwords[name])
            self.ctl("set_permissions", name, ".*", ".*", ".*")
        return self.url_for(name, password)

    def _configure(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        everything = dict.fromkeys(("configure", "write", "read"), ".*")
        definitions = {
            "vhosts": [{"name": "/"}],
            "users": [{"name": name, "password": word, "tags": ""} for name, word in self._passwords.items()],
            "permissions": [{"user": name, "vhost": "/", **everything} for name in self._passwords],
        }
        settings = {**self.settings, "load_definitions": self.folder / "definitions.json"}
        files = {
            "definitions.json": json.dumps(definitions),
            "rabbitmq.conf": "".join(f"{name} = {value}\n" for name, value in settings.items()),
            "plugins": "[].\n",
            "env.conf": "",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)

    def _spawn(self, *command):
        with open(self.folder / "console.log", "ab") as log:
            return subprocess.Popen(
                command, env=self._environment, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _is_ready(self):
        if self._server.poll() is not None:
            raise RuntimeError(f"RabbitMQ did not start:\n{(self.folder / 'console.log').read_text()[-3000:]}")
        with contextlib.suppress(OSError, amqp.AMQPError), self.channel():
            return True
        return False

    def _end(self, gently):
        for child in (self._server, self._epmd):
            if child and child.poll() is None:
                _end_tree(child, gently)
        self._server = self._epmd = None


def _end_tree(child, gently):
    root = psutil.Process(child.pid)
    tree = [*root.children(recursive=True), root]
    if gently:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    child.wait()
    wait_until(lambda: not any(map(_is_alive, tree)), "the broker's processes to end", _STOP_SECONDS)


def _is_alive(process):
    try:
        # A zombie's other threads may still hold its ports.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def free_ports(count):
    """The first of `count` free ports, below the range from which the kernel serves outgoing connections."""
    for _ in range(100):
        first = random.SystemRandom().randrange(10_000, 20_000, count)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RuntimeError("found no free ports")
