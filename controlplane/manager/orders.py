"""Each node's own part of the state, as numbered changes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from controlplane.manager.launches import launch_for, spec_for
from controlplane.manager.ledger import Send
from controlplane.manager.model import Job, Node, Step
from controlplane_schemas.events.calls import CallAnswer
from controlplane_schemas.events.members import Placed
from controlplane_schemas.events.nodes import Directive, Work
from controlplane_schemas.routes import node_key

_ITEMS_AN_EVENT = 2000
_LINES_AN_EVENT = 32


@dataclass(slots=True)
class _Unsent:
    steps: list[Step] = field(default_factory=list)
    directives: dict[int, Directive] = field(default_factory=dict)
    answers: dict[tuple[int, int], Directive] = field(default_factory=dict)
    forget: list[int] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


class OrderBook:
    """Nothing is kept for a node that has no session: its next one starts from the whole state."""

    def __init__(
        self,
        cluster: str,
        epoch: int,
        environment_of: Callable[[Job], dict[str, str]],
        members_of: Callable[[Job, int, str], list[Placed]],
        margin_percent: int,
    ) -> None:
        self._margin_percent = margin_percent
        self._members_of = members_of
        self.stamp: dict[str, Any] = {"cluster": cluster, "epoch": epoch}
        self._environment_of = environment_of
        self._unsent: dict[Node, _Unsent] = {}
        self._direct: list[Send] = []

    def _for(self, node: Node) -> _Unsent:
        return self._unsent.get(node) or self._unsent.setdefault(node, _Unsent())

    def launch(self, node: Node, step: Step) -> None:
        self._for(node).steps.append(step)

    def direct(self, node: Node, directive: Directive) -> None:
        self._for(node).directives[directive["launch"]] = directive

    def answer(self, node: Node, launch: int, answer: CallAnswer) -> None:
        self._for(node).answers[launch, answer["number"]] = {"launch": launch, "answer": answer}

    def forget(self, node: Node, launch: int) -> None:
        self._for(node).forget.append(launch)

    def set(self, node: Node, **settings: Any) -> None:
        """With none, the node still gets orders, and so hears that the manager is there."""
        self._for(node).settings.update(settings)

    def restart(self, node: Node) -> None:
        self._unsent.pop(node, None)
        node.orders_sent = node.applied = 0
        node.environment = None

    def tell(self, key: str, kind: str, **fields: Any) -> None:
        self._direct.append(Send({"type": kind, **self.stamp, **fields}, key))

    def close(self) -> list[Send]:
        sends, self._direct = self._direct, []
        for node, unsent in self._unsent.items():
            if node.session is not None:
                for contents in self._contents(node, unsent):
                    node.orders_sent += 1
                    numbering = {"type": "node.orders", "session": node.session, "seq": node.orders_sent}
                    if node.clock is not None:
                        numbering["heard"] = node.clock
                    sends.append(Send({**numbering, **self.stamp, **contents}, node_key(node.name)))
        self._unsent.clear()
        return sends

    def _contents(self, node: Node, unsent: _Unsent) -> list[dict[str, Any]]:
        steps = sorted((step for step in unsent.steps if node.name in step.open), key=lambda step: step.launch)
        contents: list[dict[str, Any]] = [{"work": work} for work in self._work(node, steps)] or [{}]
        contents[0].update(unsent.settings)
        unsent.directives.update((s.launch, d) for s in steps if s.allocation.is_topology and (d := directive_for(s)))
        assigning = [unsent.directives.pop(at) for at, each in list(unsent.directives.items()) if _assigns(each)]
        directives = [*unsent.directives.values(), *unsent.answers.values()]
        for name, items in (("directives", directives), ("forget", unsent.forget)):
            for start in range(0, len(items), _ITEMS_AN_EVENT):
                if start:
                    contents.append({})
                contents[-1][name] = items[start : start + _ITEMS_AN_EVENT]
        for directive in assigning:  # Each may be large, so it gets an event of its own.
            if step := node.steps.get(directive["launch"]):
                members = self._members_of(step.allocation.job, directive["revision"], node.name)
                assignment = {"revision": directive["revision"], "members": members}
                contents.append({"directives": [{**directive, "assignment": assignment}]})
        return contents

    def _work(self, node: Node, steps: list[Step]) -> Iterator[Work]:
        """Elements of one array share a spec, which then goes once."""

        def sharing(numbered: tuple[int, Step]) -> tuple[object, ...]:
            number, step = numbered
            alone = len(step.row["nodes"]) > 1 or step.row["number"] > 0
            most = _LINES_AN_EVENT if "lines" in step.allocation.job.spec else _ITEMS_AN_EVENT
            return (step,) if alone else (step.allocation.job, number // most)

        for _, group in itertools.groupby(enumerate(steps), sharing):
            members = [step for _, step in group]
            job = members[0].allocation.job
            spec = spec_for(members[0], node.name, self._margin_percent)
            if node.environment != job.environment:
                spec["env"] = self._environment_of(job)
                node.environment = job.environment if node.keeps_env else None
            launches = [launch_for(step, node.name, self._margin_percent) for step in members]
            for step, launch in zip(members, launches, strict=True):
                if directive := directive_for(step):
                    launch["directive"] = directive
            yield {"job": job.id, "owner": job.row["owner"], "spec": spec, "launches": launches}


def _assigns(directive: Directive) -> bool:
    return "revision" in directive and "stop" not in directive


def directive_for(step: Step) -> Directive | None:
    wanted: Directive = {"launch": step.launch}
    if "directive" in step.allocation.row:
        wanted = {**step.allocation.row["directive"], "launch": step.launch}
    if step.row["number"]:
        wanted.pop("recall", None)
    if "signals_before" in step.row:
        wanted["signal_count"] -= step.row["signals_before"]
    if "call" in step.row and "stop" in step.row["call"]:
        wanted["stop"], wanted["grace"] = step.row["call"]["stop"]
    return wanted if len(wanted) > 1 else None
