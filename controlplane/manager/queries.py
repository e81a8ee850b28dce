"""Answers questions from committed state, and holds those that wait for news."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from controlplane.manager import views
from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.commands import check_access, element_position, known_job
from controlplane.manager.ledger import Refusal, Send
from controlplane.manager.state import State
from controlplane.manager.topologies import lost_nodes
from controlplane.store.rows import AllocationRow, Change, JobRow
from controlplane.store.sqlite import Store
from controlplane_schemas.events.jobs import JobDetail, JobPage, JobStatus, JobView, ListJobs, Show, Target, Wait
from controlplane_schemas.events.output import Locate, Located
from controlplane_schemas.events.system import AskStatus, ListNodes, NodeList, NoticePage, ReadNotices, Status
from controlplane_schemas.events.topologies import GetTopology, ListTopologies, TopologyFound, TopologyList
from controlplane_schemas.timing import HOLD_SECONDS
from controlplane_schemas.trust import may_act_on
from controlplane_schemas.wire import Event, error_reply

_PAGE_ROWS = 1000
_PAGE_BYTES = 2_000_000
_ANY_NOTICE = -1
"""In place of a job's id: the request waits for any public event."""


class Question(NamedTuple):
    user: str
    event: Any
    reply_key: str
    until: float
    """When it must be answered even without news, on the monotonic clock."""


class Queries:
    def __init__(self, state: State, store: Store, host: str, invalid_events: Callable[[], int]) -> None:
        self._state = state
        self._store = store
        self._host = host
        self._since = state.ledger.now
        self._invalid_events = invalid_events
        self._held: dict[int, dict[tuple[str, str], Question]] = {}
        self._indexes: Callable[[int], Indexes] = lru_cache(16)(
            lambda job: parse_array(store.spec(job)["spec"].get("array"))
        )
        self._answerers: dict[str, Callable[[str, Any, bool], Event | None]] = {
            "job.wait": self._wait,
            "job.show": self._show,
            "job.list": self._list_jobs,
            "output.locate": self._locate,
            "node.list": self._list_nodes,
            "cluster.status": self._status,
            "events.read": self._notices,
            "topology.get": self._topology,
            "topology.list": self._topologies,
        }

    @staticmethod
    def question(user: str, event: Any, reply_key: str, clock: float) -> Question:
        return Question(user, event, reply_key, clock + HOLD_SECONDS)

    def answer(self, asked: list[Question], changes: list[Change], clock: float, tick: bool) -> list[Send]:
        """Replies to new questions, and to held ones that have news or, on a tick, have waited long enough."""
        due = list(asked)
        if self._held:
            subjects = {_ANY_NOTICE if table == "notices" else key[0] for table, key, _ in changes if table in _WATCHED}
            for subject in list(self._held) if tick else subjects & self._held.keys():
                due += self._held.pop(subject).values()  # type: ignore[arg-type]
        return [Send(reply, question.reply_key) for question in due if (reply := self._try(question, clock))]

    def _try(self, question: Question, clock: float) -> Event | None:
        event = question.event
        try:
            reply = self._answerers[event["type"]](question.user, event, clock < question.until)
        except Refusal as refusal:
            return error_reply(event["id"], refusal.code, str(refusal))
        if reply is None:
            subject = _ANY_NOTICE if event["type"] == "events.read" else event["job"]
            self._held.setdefault(subject, {})[question.reply_key, event["id"]] = question
        return reply

    def _attempts(self, row: JobRow, index: int | None) -> list[AllocationRow]:
        if index is not None:
            element_position(row, self._indexes(row["id"]), index)
        return [] if index is None and row["is_array"] else self._store.attempts(row["id"], index or 0)

    def _view(self, user: str, row: JobRow, index: int | None = None) -> JobView:
        trusted = may_act_on(self._state.policy.trust, user, row["owner"])
        if index is None:
            return views.job_view(self._state, row, trusted)
        attempts = self._attempts(row, index)
        return views.element_view(self._state, row, index, attempts[-1] if attempts else None, trusted)

    def _find(self, target: Target) -> tuple[JobRow, int | None]:
        return known_job(self._state, target["job"]), target.get("index")

    def _wait(self, user: str, request: Wait, may_hold: bool) -> JobStatus | None:
        row, index = self._find(request)
        if may_hold and index is None and row["ended"] is None:
            return None
        view = self._view(user, row, index)
        return None if may_hold and view["ended"] is None else {"type": "reply.job", "to": request["id"], "job": view}

    def _show(self, user: str, request: Show, _: bool) -> JobDetail:
        row, index = self._find(request)
        spec = self._store.spec(row["id"])["spec"]
        attempts = self._attempts(row, index)
        steps = self._store.steps(attempts[-1]["id"]) if attempts and attempts[-1]["started"] is not None else []
        return {
            "type": "reply.detail",
            "to": request["id"],
            "job": self._view(user, row, index),
            "spec": spec if may_act_on(self._state.policy.trust, user, row["owner"]) else None,
            "tasks": views.task_groups(steps, spec.get("distribution", "block")),
        }

    def _list_jobs(self, user: str, request: ListJobs, _: bool) -> JobPage:
        owner = user if request.get("own") else None
        rows = self._store.jobs(request.get("after", 0), _PAGE_ROWS, request.get("ended", False), owner)
        jobs = _page((self._view(user, row) for row in rows), lambda job: 70 * len(job["nodes"]) + len(job["message"]))
        more = len(rows) == _PAGE_ROWS or len(jobs) < len(rows)
        return {"type": "reply.jobs", "to": request["id"], "jobs": jobs, "more": more}

    def _locate(self, user: str, request: Locate, may_hold: bool) -> Located | None:
        row, index = self._find(request)
        check_access(self._state, user, row)
        if may_hold and row["ended"] is None and request.get("seen") == row["revision"]:
            return None
        store, after = self._store, request.get("after", 0)
        if index is None:
            new = store.allocations_after(row["id"], after, _PAGE_ROWS)
        else:
            new = [each for each in self._attempts(row, index) if each["id"] > after]
        still_open = [
            each for each in map(store.allocation, request.get("open", ())) if each and each["job"] == row["id"]
        ]
        page = _page(new, lambda each: 80 * len(each["shares"]))
        spools = [
            views.spools(row, each, [] if each["ended"] is None else store.steps(each["id"]))
            for each in still_open + page
        ]
        live = self._state.jobs.get(row["id"])
        spec = live.spec if live else store.spec(row["id"])["spec"]
        return {
            "type": "reply.located",
            "to": request["id"],
            "job": self._view(user, row, index),
            "revision": row["revision"],
            "files": [path for path in (spec.get("output"), spec.get("error")) if path],
            "spools": spools,
            "after": page[-1]["id"] if page else after,
            "more": len(new) == _PAGE_ROWS or len(page) < len(new),
        }

    def _list_nodes(self, user: str, request: ListNodes, _: bool) -> NodeList:
        rows = (self._state.nodes[name].row for name in sorted(self._state.nodes))
        used = self._state.scheduler.used
        return {
            "type": "reply.nodes",
            "to": request["id"],
            "nodes": [
                {
                    "name": r["name"],
                    "state": r["state"],
                    "cpus": r["cpus"],
                    "cpus_used": used(r["name"]),
                    "since": r["since"],
                }
                for r in rows
            ],
        }

    def _status(self, user: str, request: AskStatus, _: bool) -> Status:
        state, position = self._state, self._store.position()
        assert position
        nodes = state.nodes.values()
        return {
            "type": "reply.status",
            "to": request["id"],
            "status": {
                "cluster": position.cluster,
                "epoch": position.epoch,
                "manager": self._host,
                "since": self._since,
                "journal_seq": position.seq,
                "nodes": Counter(node.row["state"] for node in nodes),
                "cpus": sum(node.row["cpus"] for node in nodes if node.row["state"] == "up"),
                "cpus_used": sum(state.scheduler.used(node.name) for node in nodes),
                "jobs": Counter(job.row["state"] for job in state.jobs.values()),
                "invalid_events": self._invalid_events() + sum(node.invalid_events for node in nodes),
            },
        }

    def _topology(self, user: str, request: GetTopology, _: bool) -> TopologyFound:
        state, record = self._state, self._store.topology(request["name"])
        if record is None:
            raise Refusal("unknown_topology", f"there is no topology {request['name']}; see `cplane topo list`")
        check_access(state, user, known_job(state, record["job"]))
        job = state.jobs.get(record["job"])
        return {
            "type": "reply.topology",
            "to": request["id"],
            "record": record,
            "live": job is not None,
            "lost": lost_nodes(job.allocations[0]) if job else [],
            "layout": None
            if request.get("known") == [record["job"], record["revision"]]
            else state.layout(record["job"]),
            "trust": state.policy.trust,
        }

    def _topologies(self, user: str, request: ListTopologies, _: bool) -> TopologyList:
        records = self._store.live_topologies()
        for record in records:
            if not may_act_on(self._state.policy.trust, user, record["owner"]):
                record["operation"] = None  # Its result may quote a device's error.
        return {"type": "reply.topologies", "to": request["id"], "records": records, "trust": self._state.policy.trust}

    def _notices(self, user: str, request: ReadNotices, may_hold: bool) -> NoticePage | None:
        job, newest = request.get("job"), self._state.ledger.counters["notice"]
        if job is not None:
            known_job(self._state, job)
        if (last := request.pop("last", None)) is not None:
            # Settled once: the end moves on while the request is held.
            request["after"] = max(0, newest - last) if job is None else self._store.seq_before_last(last, job)
        after = request.get("after", 0)
        events = self._store.notices(after, _PAGE_ROWS, job)
        if may_hold and request.get("hold") and not events:
            return None
        more = len(events) == _PAGE_ROWS
        after = events[-1]["seq"] if more else max(after, newest)
        return {"type": "reply.events", "to": request["id"], "events": events, "after": after, "more": more}


_WATCHED = ("jobs", "notices")


def _page(items: Iterable[Any], weight: Callable[[Any], int]) -> list[Any]:
    """As many items as fit in one reply, and at least one."""
    page, total = [], 0
    for item in items:
        page.append(item)
        total += weight(item)
        if total > _PAGE_BYTES:
            break
    return page
