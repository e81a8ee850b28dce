"""Answers questions from committed state, and holds those that wait for news."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from controlplane.manager import cluster_views, views
from controlplane.manager.arrays import Indexes, parse_array
from controlplane.manager.ledger import Refusal, Send
from controlplane.manager.replays import Replays
from controlplane.manager.runs import history_page
from controlplane.manager.state import State
from controlplane.manager.targets import check_access, element_position, known_job
from controlplane.manager.topologies import lost_nodes
from controlplane.store.rows import AllocationRow, Change, JobRow
from controlplane.store.sqlite import Store
from controlplane_schemas.events.jobs import (
    FailurePage,
    JobDetail,
    JobPage,
    JobStatus,
    JobView,
    ListFailures,
    ListJobs,
    Show,
    Target,
    Wait,
)
from controlplane_schemas.events.output import Locate, Located
from controlplane_schemas.events.system import (
    AskStatus,
    ComponentView,
    ListNodes,
    ListReservations,
    NodeList,
    NoticePage,
    ReadNotices,
    ReservationList,
    Status,
)
from controlplane_schemas.events.topologies import GetTopology, ListTopologies, TopologyFound, TopologyList
from controlplane_schemas.spelling import did_you_mean
from controlplane_schemas.timing import HOLD_SECONDS
from controlplane_schemas.trust import may_act_on
from controlplane_schemas.wire import Event, error_reply

_PAGE_ROWS = 1000
_PAGE_BYTES = 2_000_000
_SCANNED_ELEMENTS = 4000
_SHOWN_TASKS = 50_000
"""Tasks in all of the steps that `show` lists, if each is as wide as the job."""
_ANY_NOTICE = -1
"""In place of a job's id: the request waits for any public event."""
_REPLAYS = -2
_SUBJECTS = {"events.read": _ANY_NOTICE, "workload.add": _REPLAYS, "workload.poll": _REPLAYS}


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
        self.leader: ComponentView = {
            "kind": "manager",
            "host": host,
            "role": "leader",
            "since": state.ledger.now,
            "health": "ok",
        }
        self._invalid_events = invalid_events
        self._held: dict[int, dict[tuple[str, str], Question]] = {}
        self._indexes: Callable[[int], Indexes] = lru_cache(16)(
            lambda job: parse_array(store.spec(job)["spec"].get("array"))
        )
        self._replays = Replays(state)
        self._answerers: dict[str, Callable[[str, Any, bool], Event | None]] = {
            "job.wait": self._wait,
            "job.show": self._show,
            "job.list": self._list_jobs,
            "job.failures": self._list_failures,
            "output.locate": self._locate,
            "node.list": self._list_nodes,
            "reservation.list": self._list_reservations,
            "cluster.status": self._status,
            "events.read": self._notices,
            "topology.get": self._topology,
            "topology.list": self._topologies,
            "workload.add": self._replays.add,
            "workload.poll": self._replays.poll,
            "history.read": lambda user, request, _: history_page(store, request),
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
        sends: list[Send] = []
        while due:
            sends += [Send(reply, question.reply_key) for question in due if (reply := self._try(question, clock))]
            due = list(self._held.pop(_REPLAYS, {}).values()) if self._replays.has_news else []
            self._replays.has_news = False
        return sends

    def _try(self, question: Question, clock: float) -> Event | None:
        event = question.event
        try:
            reply = self._answerers[event["type"]](question.user, event, clock < question.until)
        except Refusal as refusal:
            return error_reply(event["id"], refusal.code, str(refusal))
        if reply is None:
            subject = _SUBJECTS.get(event["type"]) or event["job"]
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
        may_hold &= request.get("hold", True)
        if may_hold and index is None and row["ended"] is None:
            return None
        view = self._view(user, row, index)
        return None if may_hold and view["ended"] is None else {"type": "reply.job", "to": request["id"], "job": view}

    def _show(self, user: str, request: Show, _: bool) -> JobDetail:
        row, index = self._find(request)
        state, spec = self._state, self._store.spec(row["id"])["spec"]
        attempts, view, live = self._attempts(row, index), self._view(user, row, index), state.jobs.get(row["id"])
        latest = attempts[-1] if attempts and attempts[-1]["started"] is not None else None
        most = max(1, min(_PAGE_ROWS, _SHOWN_TASKS // max(row["tasks"], 1)))
        steps = self._store.steps(latest["id"], most) if latest else []
        trusted = may_act_on(state.policy.trust, user, row["owner"])
        culprit = next((each for each in reversed(attempts) if "cause" in each), None)
        if index is None and row["is_array"] and "culprit" in row:
            culprit = self._store.allocation(row["culprit"])
        culprit = culprit if trusted and culprit and culprit["cause"]["state"] != "completed" else None
        usage: Any = row if index is None else attempts[-1] if attempts else {}
        competes = live and live.wanted and view["state"] == "pending"
        lines = spec.pop("lines", None)
        detail: JobDetail = {
            "type": "reply.detail",
            "to": request["id"],
            "job": view,
            "spec": spec if trusted else None,
            "tasks": views.task_groups(steps, spec.get("distribution", "block")),
            "steps": views.step_views(steps, trusted),
            "expected_start": state.scheduler.expected_start(live.request, state.ledger.now)
            if live and competes
            else None,
            "cpu_seconds": usage.get("cpu_seconds"),
            "peak_mib": usage.get("peak_mib"),
            "cause": culprit["cause"] if culprit else None,
            "stderr_tail": culprit.get("stderr_tail", "") if culprit else "",
        }
        if trusted and lines and index is not None:
            detail["line"] = lines[index - 1]
        return detail

    def _list_failures(self, user: str, request: ListFailures, _: bool) -> FailurePage:
        row = known_job(self._state, request["job"])
        check_access(self._state, user, row)
        if not row["is_array"]:
            raise Refusal("invalid", f"job {row['id']} is not an array; see `cplane show {row['id']}`")
        failed, after = self._store.failed_allocations(row["id"], request.get("after", 0), _SCANNED_ELEMENTS)
        lines = self._store.spec(row["id"])["spec"].get("lines") if failed else None
        found = (views.failure_view(each, lines) for each in failed)
        page = _page(found, lambda each: 200 + 2 * len(each["message"] + (each["line"] or "")))
        after = failed[len(page) - 1]["id"] if len(page) < len(failed) else after
        return {
            "type": "reply.failures",
            "to": request["id"],
            "failures": page,
            "after": after or 0,
            "more": bool(after),
        }

    def _list_jobs(self, user: str, request: ListJobs, _: bool) -> JobPage:
        rows, after = self._store.jobs(
            {**request, "owner": user} if request.get("own") else request,
            min(request.get("limit", _PAGE_ROWS), _PAGE_ROWS),
        )
        jobs = _page((self._view(user, row) for row in rows), lambda job: 70 * len(job["nodes"]) + len(job["message"]))
        after = jobs[-1]["id"] if len(jobs) < len(rows) else after
        return {"type": "reply.jobs", "to": request["id"], "jobs": jobs, "after": after or 0, "more": after is not None}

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
            "removed": sorted({node for each in spools for node in each["ends"]} - self._state.nodes.keys()),
            "after": page[-1]["id"] if page else after,
            "more": len(new) == _PAGE_ROWS or len(page) < len(new),
        }

    def _list_nodes(self, user: str, request: ListNodes, _: bool) -> NodeList:
        nodes = [cluster_views.node_view(self._state, node) for _, node in sorted(self._state.nodes.items())]
        return {"type": "reply.nodes", "to": request["id"], "nodes": nodes}

    def _list_reservations(self, user: str, request: ListReservations, _: bool) -> ReservationList:
        return {"type": "reply.reservations", "to": request["id"], "reservations": self._store.reservations()}

    def _status(self, user: str, request: AskStatus, _: bool) -> Status:
        position = self._store.position()
        assert position
        status = cluster_views.status_view(self._state, position, self.leader, self._invalid_events())
        return {"type": "reply.status", "to": request["id"], "status": status}

    def _topology(self, user: str, request: GetTopology, _: bool) -> TopologyFound:
        state, record = self._state, self._store.topology(request["name"])
        if record is None:
            guess = did_you_mean(
                request["name"].partition(".")[0], (job.row["name"] for job in state.topologies.values())
            )
            raise Refusal(
                "unknown_topology", f"there is no topology {request['name']}; {guess or 'see `cplane topo list`'}"
            )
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
