"""Real clusters for tests, driven through the `cplane` command as a user would."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from controlplane import Client, Refused
from support.broker import wait_until

CPLANE = str(Path(sys.executable).with_name("cplane"))
NODES = ("node1", "node2")
_MARK = "CPLANE_TEST_PROCESS"
os.environ[_MARK] = str(os.getpid())  # A Client passes it on to its tasks, which have no CPLANE_HOME.


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_when_written(path):
    """The file's first line, once it is whole."""
    return wait_until(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text().strip(), path.name)


class Cluster:
    """With no broker and nothing started: the first command starts the embedded cluster."""

    as_self = ("--run-as", "root") if os.geteuid() == 0 else ()
    for_all = as_self or ("--allow-user", "alice", "--allow-user", "bob")

    def __init__(self, home, broker=None):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        self.broker = broker
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("CPLANE_")}
        self.env.update({"CPLANE_HOME": str(home), **({"CPLANE_BROKER": broker} if broker else {})})
        self.daemons = {}
        self._commands = []
        self._client = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            for command in self._commands:
                command.kill()
                command.wait()
            self._shut_down()
            if self._client:
                self._client.close()
            wait_until(lambda: not self.processes(), "the cluster's processes to end")
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for daemon in self.daemons.values():
                daemon.wait()
        for log in (*self.home.glob("*.log"), *self.home.glob("embedded/log")):
            assert "Traceback" not in log.read_text(), log.read_text()

    def _shut_down(self):
        if self.broker is None:
            self.ok("local", "stop")
        elif "manager" in self.daemons:
            self.cancel_all()
        for name in sorted(self.daemons, key=lambda name: name == "manager"):
            self.stop(name)

    def cancel_all(self):
        jobs = [job.id for job in self.client.jobs()]
        for job in jobs:
            with contextlib.suppress(Refused):
                self.client.cancel(job, "KILL")
        self.client.wait_many(jobs, timeout=20)

    def processes(self, *words):
        """Daemons, keepers and tasks that belong to this cluster, and have all of `words` among their arguments."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                arguments = process.cmdline()
                variables = process.environ()
                from_client = variables.get(_MARK) == os.environ[_MARK] and "CPLANE_TASK" in variables
                mine = from_client or Path(variables.get("CPLANE_HOME", "")).is_relative_to(self.home)
                mine = mine or any(word.startswith(f"{self.home}/") for word in arguments)
                if mine and set(words) <= set(arguments) and process.pid != os.getpid() and is_running(process.pid):
                    found.append(process)
        return found

    def keeper(self, node):
        return min(self.processes("controlplane_agents.keeper", node), key=lambda each: (each.create_time(), each.pid))

    def pmix_servers(self, node):
        forks = self.processes("controlplane_agents.keeper", node)
        return [each for each in forks if each.name() == "cplane-pmix"]

    @property
    def client(self):
        self._client = self._client or Client(self.broker or f"unix:{self.home}/embedded/gateway.sock")
        return self._client

    def _arguments(self, words, env, options):
        defaults = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return {"args": [CPLANE, *map(str, words)], "env": {**self.env, **(env or {})}, **defaults, **options}

    def cplane(self, *words, env=None, **options):
        return subprocess.run(**self._arguments(words, env, options), timeout=100)

    def ok(self, *words, **options):
        done = self.cplane(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *words):
        return json.loads(self.ok(*words, "--json"))

    def popen(self, *words, env=None, **options):
        self._commands.append(subprocess.Popen(**self._arguments(words, env, options)))
        return self._commands[-1]

    def submit(self, *words, **options):
        return int(self.ok("submit", *words, **options))

    def job(self, job):
        return self.client.show(job).job

    def logs(self, job):
        return b"".join(output.data for output in self.client.logs(job)).decode()

    def wait_for_output(self, job, text):
        wait_until(lambda: text in self.logs(job), f"{text!r} from job {job}")

    def start(self, name, *words, env=None):
        with open(self.home / f"{name}.log", "a") as log:
            self.daemons[name] = subprocess.Popen(**self._arguments(words, env, {"stdout": log, "stderr": log}))

    def start_manager(self, *flags):
        self.start("manager", "serve", *flags)

    def start_agent(self, name, *flags, cpus=4, env=None):
        self.start(
            name, "agent", "--name", name, "--cpus", cpus, "--address", "127.0.0.1", *(flags or self.as_self), env=env
        )

    def log(self, name):
        return (self.home / f"{name}.log").read_text()

    def wait_for_nodes(self, *names):
        up = lambda: {node.name for node in self.client.nodes() if node.state == "up"}  # noqa: E731
        wait_until(lambda: up() >= set(names), f"{names} to be up", 30)

    def stop(self, name):
        self.daemons[name].terminate()
        assert self.daemons[name].wait(20) == 0, self.log(name)
        del self.daemons[name]

    def kill(self, name):
        daemon = self.daemons.pop(name)
        daemon.kill()
        daemon.wait()


@contextlib.contextmanager
def running_cluster(home, broker=None, nodes=NODES, cpus=4, manager_flags=()):
    with Cluster(home, broker) as cluster:
        if broker:
            cluster.start_manager(*manager_flags)
            for node in nodes:
                cluster.start_agent(node, cpus=cpus)
            cluster.wait_for_nodes(*nodes)
        else:
            cluster.ok("local", "start", "--nodes", len(nodes), "--cpus", cpus)
        yield cluster
