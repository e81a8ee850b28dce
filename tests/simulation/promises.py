"""The promises, checked at each message that a leader sends and each start and end of a task."""

from collections import Counter

from controlplane_schemas import routes
from simulation.machines import Head


class Promises:
    def __init__(self, world):
        self._world = world
        self.acknowledged, self.ends_seen = {}, {}
        """By the job's name: its id, and the view that its waiter got."""
        self.starts, self.running, self.outcomes = set(), {}, {}
        self._obeyed, self._terms, self._acted = {}, {}, {}
        self._newest = None

    def _require(self, condition, promise, detail):
        if not condition:
            self._world.fail(f"promise {promise} is broken: {detail}")

    def on_acknowledged(self, name, job):
        self._require(job not in self.acknowledged.values(), 1, f"the id {job} was given out twice")
        self.acknowledged[name] = job
        self._check_acknowledged({name: job})

    def _check_acknowledged(self, jobs):
        for name, job in jobs.items():
            row = self._newest and self._newest.store.job(job)
            self._require(row and row["name"] == name, 1, f"{name} was acknowledged as job {job}, and is lost")

    def on_publish(self, process, exchange, body):
        """Whatever a leader has acted on must be in the history of every later one."""
        head = process.machine
        if not (isinstance(head, Head) and exchange in (routes.EVENTS, routes.ORDERS)):
            return
        last = head.store.position()
        if last is None or not head.manager.state or head.manager.state.epoch != last.epoch:
            return
        self._require(
            self._terms.setdefault(last.epoch, last.term) == last.term, 4, f"two leaders of epoch {last.epoch}"
        )
        is_new, self._acted[last.epoch] = last.epoch not in self._acted, last
        if last.epoch == max(self._acted):
            self._newest = head
        if is_new or head is not self._newest:
            for acted in self._acted.values():
                has_it = self._newest.store.has_entry(acted.term, acted.epoch, acted.seq)
                self._require(
                    has_it, 4, f"entry {acted.seq} of epoch {acted.epoch} was acted on, and a later leader lacks it"
                )
            self._check_acknowledged(self.acknowledged)

    def on_obeying(self, node, epoch):
        self._require(epoch >= self._obeyed.get(node, 0), 4, f"{node} went back to the leader of epoch {epoch}")
        self._obeyed[node] = epoch

    def on_start(self, node, launch):
        """Returns how long the task will run, and its exit code."""
        element, attempt = (launch["name"], launch.get("index", 0)), launch.get("attempt", 1)
        self._world.note(f"{node} starts {element}, attempt {attempt}")
        self._require((element, attempt, node) not in self.starts, 2, f"{element} started twice on {node}")
        self.starts.add((element, attempt, node))
        parts = sum(1 for each in self.starts if each[:2] == (element, attempt))
        self._require(parts <= len(launch["nodes"]), 2, f"attempt {attempt} of {element} started again elsewhere")
        alive = self.running.setdefault(element, {})
        self._require(set(alive.values()) <= {attempt}, 2, f"two attempts of {element} run at once")
        alive[node] = attempt
        return self._world.behaviour(launch["name"], attempt)

    def on_end(self, node, launch, cause, by_itself):
        element = (launch["name"], launch.get("index", 0))
        del self.running[element][node]
        if by_itself:
            self.outcomes[element, launch.get("attempt", 1), node] = cause["exit_code"] if cause else 0

    def at_the_end(self, specs, cancelled):
        store = self._newest.store
        rows = store.jobs({"ended": True}, 1000)[0]
        names = Counter(row["name"] for row in rows)
        self._require(names == Counter(list(specs)), 1, f"the store has {dict(names)}")
        for row in rows:
            name = row["name"]
            self._require(
                row["ended"] is not None and row["cause"]["state"] == row["state"],
                5,
                f"{name} has no final state and cause",
            )
            self._require(self.ends_seen[name]["state"] == row["state"], 6, f"the waiter of {name} saw another end")
            for attempt in store.allocations_after(row["id"], 0, 1000):
                self._check_attempt(name, attempt, name in cancelled)
        self._require(not any(self.running.values()), 5, f"tasks are left: {self.running}")

    def _check_attempt(self, name, row, was_cancelled):
        cause, element = row["cause"], (name, row["index"])
        codes = [self.outcomes.get((element, row["attempt"], share[0])) for share in row["shares"]]
        if cause["state"] == "completed":
            is_true = set(codes) == {0}
        elif cause["reason"] == "exit_code":
            is_true = cause["exit_code"] in codes
        elif cause["state"] == "cancelled":
            is_true = was_cancelled or cause["reason"] == "preempted"
        else:
            is_true = cause["state"] == "lost" and self._world.is_harsh
        self._require(is_true, 3, f"{element} is recorded as {cause}, but its tasks ended with {codes}")
