"""A cluster that is meant to survive: two managers with a store each, and several agents."""

import contextlib
import json
import signal
import time
from typing import NamedTuple

import psutil

from controlplane import Client
from support.broker import wait_until
from support.cluster import NODES, Cluster
from support.ledger import Ledger
from support.load import PATIENCE_SECONDS, Load, Riders

MANAGERS = ("head1", "head2")
_FRAGILE_SECONDS = 6


class Rig(Cluster):
    def __init__(self, home, broker, lost_after="60s", cpus=8):
        super().__init__(home, broker)
        self._client = Client(broker, patience=PATIENCE_SECONDS)
        self._lost_after, self._cpus = lost_after, cpus
        self._led_since = None

    def start_all(self, nodes=NODES):
        self.revive(MANAGERS[0])
        wait_until(self._terms, "the first manager to lead", 60)
        self._led_since = time.monotonic()
        for name in (MANAGERS[1], *nodes):
            self.revive(name)
        self.wait_until_whole(nodes)

    def revive(self, name):
        if name in MANAGERS:
            self.start(name, "serve", "--lost-after", self._lost_after, env={"CPLANE_HOME": str(self.home / name)})
        else:
            self.start_agent(name, cpus=self._cpus)

    def entries(self, name):
        lines = self.log(name).rpartition("\n")[0].splitlines() if (self.home / f"{name}.log").exists() else ()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def _terms(self):
        for name, daemon in self.daemons.items():
            assert daemon.poll() is None, f"{name} has exited: {self.log(name)[-2000:]}"
        return sorted(
            (entry["epoch"], name)
            for name in MANAGERS
            for entry in self.entries(name)
            if entry["event"] in ("manager.boot", "manager.role") and entry["role"] == "leader"
        )

    @property
    def leader(self):
        """The one that began the latest term."""
        return self._terms()[-1][1]

    @property
    def standby(self):
        return next(name for name in MANAGERS if name != self.leader)

    def wait_until_whole(self, nodes=NODES):
        """Until every node is up and the standby could take over."""

        def is_in_step():
            # One that was killed is listed for a while yet, and one that was frozen may not know that it was dropped.
            managers = [each for each in self.client.status().components if each["kind"] == "manager"]
            standbys = [each for each in managers if each["role"] == "standby"]
            newest = max(standbys, key=lambda each: each["since"], default=None)
            born = psutil.Process(self.daemons[self.standby].pid).create_time()
            rosters = [entry["hosts"] for entry in self.entries(self.leader) if entry["event"] == "in step"]
            was_dropped = rosters and len(rosters[-1]) < len(MANAGERS)
            return newest and newest["health"] == "ok" and newest["since"] > born and not was_dropped

        wait_until(is_in_step, "the standby to be in step", 90)
        self.wait_for_nodes(*nodes)

    def wait_until_broker_may_crash(self):
        """RabbitMQ 3.10 cannot reopen its first stream after a crash in that stream's first seconds."""
        wait_until(lambda: time.monotonic() > self._led_since + _FRAGILE_SECONDS, "the stream to settle")

    @contextlib.contextmanager
    def frozen(self, name):
        self.daemons[name].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemons[name].send_signal(signal.SIGCONT)

    def event_types(self):
        return [event.type for event in self.client.events()]

    def check_one_leader_a_term(self):
        epochs = [epoch for epoch, _ in self._terms()]
        assert len(epochs) == len(set(epochs)), self._terms()

    def __exit__(self, failure, *rest):
        if failure:  # It may be in no state to shut down.
            for name in list(self.daemons):
                self.kill(name)
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        super().__exit__(failure, *rest)


class Trial(NamedTuple):
    rig: Rig
    load: Load
    ledger: Ledger

    def recover(self):
        self.load.wait_for_progress()
        self.rig.wait_until_whole()

    def start_long_task(self, name, node, retryable=False):
        """It runs until `release`. Returns its job and its process."""
        work = f"until [ -e {self.rig.home}/released ]; do sleep .1; done"
        job = self.load.submit(self.rig.client, name, work, retryable=retryable, nodelist=node)
        return job, wait_until(lambda: self.ledger.notes("start").get(f"{name}.0"), f"{name} to start", 30)[0][2]

    def release(self):
        (self.rig.home / "released").touch()


@contextlib.contextmanager
def under_load(rig, may_lose_on=None):
    """Afterwards every promise is checked. Only plain tasks on the node `may_lose_on` may be reported as lost."""
    ledger, riders = Ledger(rig.home / "ledger"), Riders(rig, NODES[0])
    with Load(rig.broker, ledger) as load:
        trial = Trial(rig, load, ledger)
        load.wait_for_progress()
        yield trial
        trial.recover()
        trial.release()
        riders.verify()
        load.verify(rig.client, may_lose_on)
    rig.check_one_leader_a_term()
    wait_until(lambda: not rig.processes(str(rig.home / "ledger")), "every task's processes to be gone")


@contextlib.contextmanager
def trial_on(url, folder, may_lose_on=None, **options):
    with Rig(folder / "home", url, **options) as rig:
        rig.start_all()
        with under_load(rig, may_lose_on) as trial:
            yield trial
