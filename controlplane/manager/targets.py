"""Finds the job or element that a command or a question names, or refuses it."""

from controlplane.manager.arrays import Indexes
from controlplane.manager.ledger import Refusal
from controlplane.manager.state import State
from controlplane.store.rows import JobRow
from controlplane_schemas.names import job_label
from controlplane_schemas.trust import may_act_on


def known_job(state: State, job: int) -> JobRow:
    row = state.job_row(job)
    if row is None:
        raise Refusal("unknown_job", f"there is no job {job}; see `cplane jobs --all`")
    return row


def check_access(state: State, user: str, row: JobRow) -> None:
    if not may_act_on(state.policy.trust, user, row["owner"]):
        raise Refusal("forbidden", f"job {row['id']} belongs to {row['owner']}, and {user} is not an admin")


def element_position(row: JobRow, indexes: Indexes, index: int) -> int:
    position = indexes.position(index) if row["is_array"] else None
    if position is None:
        detail = f"has no element {index}" if row["is_array"] else "is not an array"
        raise Refusal("unknown_job", f"there is no job {job_label(row['id'], index)}: job {row['id']} {detail}")
    return position
