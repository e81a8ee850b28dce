"""The device state machine, with FairMQ's names."""

from collections.abc import Iterable
from typing import NamedTuple

UNDEFINED = "UNDEFINED"
"""No device rests here: it stands for one that has not answered."""
IDLE = "IDLE"
READY = "READY"
RUNNING = "RUNNING"
EXITING = "EXITING"
ERROR = "ERROR"
MIXED = "MIXED"
"""Only for a set of devices."""


class Transition(NamedTuple):
    sources: tuple[str, ...]
    working: str | None
    """A state that is left by itself, once the work is done."""
    target: str


TRANSITIONS = {
    "INIT DEVICE": Transition((IDLE,), None, "INITIALIZING DEVICE"),
    "COMPLETE INIT": Transition(("INITIALIZING DEVICE",), None, "INITIALIZED"),
    "BIND": Transition(("INITIALIZED",), "BINDING", "BOUND"),
    "CONNECT": Transition(("BOUND",), "CONNECTING", "DEVICE READY"),
    "INIT TASK": Transition(("DEVICE READY",), "INITIALIZING TASK", READY),
    "RUN": Transition((READY,), None, RUNNING),
    "STOP": Transition((RUNNING,), None, READY),
    "RESET TASK": Transition((READY,), "RESETTING TASK", "DEVICE READY"),
    "RESET DEVICE": Transition(("INITIALIZED", "BOUND", "DEVICE READY"), "RESETTING DEVICE", IDLE),
    "END": Transition((IDLE,), None, EXITING),
}
ERROR_FOUND = "ERROR FOUND"
"""Leads from any state but a final one to ERROR, even while another transition is under way."""

CONFIGURE = ("INIT DEVICE", "COMPLETE INIT", "BIND", "CONNECT", "INIT TASK")
LADDER = (IDLE, *(TRANSITIONS[name].target for name in (*CONFIGURE, "RUN")))
"""The states in which a healthy device rests, from the bottom up."""
FINAL = (EXITING, ERROR)


def is_legal(state: str, transition: str) -> bool:
    return state not in FINAL if transition == ERROR_FOUND else state in TRANSITIONS[transition].sources


def aggregate(states: Iterable[str]) -> str:
    """Of the devices that are not ignored."""
    distinct = set(states)
    if ERROR in distinct:
        return ERROR
    return distinct.pop() if len(distinct) == 1 else MIXED if distinct else UNDEFINED
