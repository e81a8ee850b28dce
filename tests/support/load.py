"""Users who go on submitting, waiting and reading while things fail."""

import itertools
import threading
import time
from typing import NamedTuple

from controlplane import Client, Unreachable
from support.broker import wait_until

PATIENCE_SECONDS = 120
RETRIES = 10


class Submitted(NamedTuple):
    name: str
    size: int
    retryable: bool

    @property
    def tasks(self):
        return [f"{self.name}.{index}" for index in range(self.size)]


class Load:
    """Single jobs and arrays, plain and retryable in turn, at `rate` tasks a second until `limit` are acknowledged."""

    def __init__(self, url, ledger, rate=40, limit=20_000, array=9, plain_nodes=None):
        self.jobs = {}
        self.refusals = []
        self.acknowledged = 0
        self._url, self._ledger, self._plain_nodes = url, ledger, plain_nodes
        self._rate, self._limit, self._array = rate, limit, array
        self._stopping = threading.Event()
        self._error = None
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    @property
    def is_done(self):
        if self._error:
            raise self._error
        return not self._thread.is_alive()

    def submit(self, client, name, work, size=1, retryable=False, **options):
        command, array = self._ledger.command(name, work), range(size) if size > 1 else None
        job = client.submit(
            command, name=name, ntasks=1, array=array, retries=RETRIES if retryable else None, **options
        )
        assert job not in self.jobs, f"the id {job} was given twice"
        self.jobs[job] = Submitted(name, size, retryable)
        return job

    def _run(self):
        began, kinds = time.monotonic(), itertools.cycle(itertools.product((1, self._array), (False, True)))
        try:
            with Client(self._url, patience=PATIENCE_SECONDS) as client:
                for number, (size, retryable) in enumerate(kinds):
                    size = min(size, self._limit - self.acknowledged)
                    if not size or self._stopping.wait(began + self.acknowledged / self._rate - time.monotonic()):
                        return
                    self._submit_unless_refused(client, f"job{number}", size, retryable)
        except BaseException as error:
            self._error = error

    def _submit_unless_refused(self, client, name, size, retryable):
        try:
            self.submit(client, name, "sleep .05", size, retryable, nodelist=None if retryable else self._plain_nodes)
            self.acknowledged += size
        except Unreachable as error:
            if error.maybe_applied or "alarm" not in str(error):
                raise
            self.refusals.append(name)

    def wait_for_progress(self, seconds=90):
        """Until work that is submitted from now on has run."""
        known = set(self.jobs.copy())

        def has_run():
            ended = self._ledger.notes("end")
            return (
                self.is_done
                or sum(each.tasks[-1] in ended for job, each in self.jobs.copy().items() if job not in known) >= 8
            )

        wait_until(has_run, "new work to be taken and run", seconds)

    def verify(self, client, may_lose_on=None, seconds=90):
        """Stop, and hold the cluster's account against the ledger. Returns the tasks that it reports as lost."""
        self.__exit__()
        assert self.is_done
        ended = client.wait_many(self.jobs, seconds)
        listed = [(job.id, job.name) for job in client.iter_jobs(all=True) if job.name != Riders.NAME]
        assert listed == sorted((job, each.name) for job, each in self.jobs.items())
        lost = []
        for job in (job for job in ended if job.state != "completed"):
            submitted = self.jobs[job.id]
            elements = client.wait_many(f"{job.id}_{at}" for at in range(submitted.size)) if job.elements else [job]
            for task, element in zip(submitted.tasks, elements, strict=True):
                if element.state != "completed":
                    assert (element.state, element.nodes, submitted.retryable) == ("lost", [may_lose_on], False), (
                        element
                    )
                    assert may_lose_on in element.message
                    lost.append(task)
        plain, retryable = (
            {task for each in self.jobs.values() if each.retryable == kind for task in each.tasks}
            for kind in (False, True)
        )
        violations = self._ledger.violations(plain, retryable, lost)
        assert not violations, violations[:20]
        return lost


class Riders:
    """An attached `run` that prints all the time, with a `wait` and a `logs -f` on another such job."""

    NAME = "rider"

    def __init__(self, cluster, node):
        self._cluster, self._gate = cluster, cluster.home / "riders-may-end"
        script = f'n=0; until [ -e {self._gate} ]; do echo $((n += 1)); sleep .1; done; echo "$n in all"; exit 7'
        job = ("-J", self.NAME, "-w", node, "sh", "-c", script)
        detached = cluster.submit(*job)
        self._commands = {
            "wait": self._start("wait", detached),
            "run": self._start("run", *job),
            "logs": self._start("logs", "-f", detached),
        }
        wait_until(lambda: self._output("run") and self._output("logs"), "the riders' first output", 30)

    def _start(self, *words):
        with open(self._cluster.home / f"{words[0]}.out", "w") as out, open(f"{out.name}.err", "w") as errors:
            return self._cluster.popen(*words, stdout=out, stderr=errors)

    def _output(self, name, suffix=""):
        return (self._cluster.home / f"{name}.out{suffix}").read_text()

    def verify(self):
        for name, command in self._commands.items():
            assert command.poll() is None, f"{name} left early: {self._output(name, '.err')}"
        self._gate.touch()
        for name, code in (("wait", 7), ("run", 7), ("logs", 0)):
            assert self._commands[name].wait(90) == code, self._output(name, ".err")
        for name in ("run", "logs"):
            *numbers, last = self._output(name).splitlines()
            assert (numbers, last) == ([str(n + 1) for n in range(len(numbers))], f"{len(numbers)} in all")
