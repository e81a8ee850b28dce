"""How each state of a job, node, daemon or device is coloured, on a terminal and on the dashboard."""

from controlplane_schemas import states

_BY_TONE = {
    "good": ("ok", "up", "completed", states.RUNNING),
    "busy": ("running", *(each.working for each in states.TRANSITIONS.values() if each.working), *states.LADDER[1:-1]),
    "waiting": ("pending", "held", "draining", states.IDLE, states.MIXED, states.UNDEFINED),
    "bad": ("failed", "timeout", "lost", "unreachable", "down", states.ERROR),
    "over": ("cancelled", states.EXITING),
}
TONES = {state: tone for tone, group in _BY_TONE.items() for state in group}
