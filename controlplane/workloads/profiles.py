"""Reads one Batsim profile, under any of the names that its type has had."""

import dataclasses
from collections.abc import Callable
from math import isqrt

from controlplane.workloads.faults import quoted
from controlplane.workloads.fields import Fields
from controlplane.workloads.model import MAX_TIME, Delay, Homogeneous, Parallel, Profile, Sequence, Unmodelled
from controlplane.workloads.traces import TraceReader
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.spelling import did_you_mean

_LARGEST_EXIT_CODE = 2**31 - 1


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "")


def _delay(fields: Fields, _: TraceReader) -> Profile:
    return Delay(fields.positive("delay", MAX_TIME))


def _parallel(fields: Fields, _: TraceReader) -> Profile:
    if not (fields.has("cpu") or fields.has("com")):
        fields.refuse("it needs cpu, com or both")
    flops, matrix = (fields.amounts(key) if fields.has(key) else [] for key in ("cpu", "com"))
    size = len(flops) or isqrt(len(matrix))
    if matrix and len(matrix) != size * size:
        wanted = f"{size * size:,} entries for the {size:,} of cpu" if flops else "a square number of entries"
        fields.refuse(f"com must have {wanted}, and has {len(matrix):,}")
        matrix = []
    rows = [sum(matrix[at * size : (at + 1) * size]) for at in range(size)]
    columns = [sum(matrix[at::size]) for at in range(size)]
    return Parallel(size, max(flops, default=0), max(rows + columns, default=0), sum(rows))


_SPREAD_BY_STRATEGY = {
    "definedamountsusedforeachvalue": "none",
    "definedamountusedforeachvalue": "none",
    "definedamountsspreaduniformly": "pairs",
    "definedamountspreaduniformly": "pairs",
}


def _homogeneous(fields: Fields, _: TraceReader) -> Profile:
    key = "generation_strategy"
    spread = _SPREAD_BY_STRATEGY.get(_plain(str(fields.values[key]))) if fields.has(key) else "none"
    if spread is None:
        fields.wrong(key, "DefinedAmountsUsedForEachValue or DefinedAmountsSpreadUniformly")
    return Homogeneous(fields.number("cpu"), fields.number("com"), spread or "none")


def _total(fields: Fields, _: TraceReader) -> Profile:
    return Homogeneous(fields.number("cpu"), fields.number("com"), "nodes")


def _sequence(fields: Fields, _: TraceReader) -> Profile:
    counts = {fields.whole(key, 1, MAX_INTEGER) for key in ("repeat", "nb") if fields.has(key)}
    if len(counts - {0}) > 1:
        fields.refuse("repeat and its older name, nb, disagree")
    return Sequence(tuple(map(str, fields.list_of("seq", (str, int), "profile names"))), max(counts, default=1))


def _trace(fields: Fields, traces: TraceReader) -> Profile:
    index = fields.name("filename" if fields.has("filename") else "trace")
    return (index and traces.read(index, fields.place)) or Unmodelled("")


def _typed_trace(fields: Fields, traces: TraceReader) -> Profile:
    if _plain(str(fields.values.get("trace_type"))) not in ("smpi", "fractionalcomputation", "usage"):
        fields.wrong("trace_type", "SMPI or FractionalComputation")
    return _trace(fields, traces)


def _unmodelled(fields: Fields, _: TraceReader) -> Profile:
    return Unmodelled(fields.values["type"])


_SPELLINGS: dict[Callable[[Fields, TraceReader], Profile], str] = {
    _delay: "delay DelayProfile",
    _parallel: "parallel msg_par ptask ParallelTaskProfile",
    _homogeneous: "parallel_homogeneous msg_par_hg ptask_homogeneous ParallelTaskHomogeneousProfile",
    _total: "parallel_homogeneous_total msg_par_hg_tot",
    _sequence: "composed SequentialCompositionProfile",
    _trace: "smpi usage_trace",
    _typed_trace: "TraceReplayProfile",
    _unmodelled: """
        parallel_homogeneous_pfs msg_par_hg_pfs0 msg_par_hg_pfs_tiers ptask_on_storage_homogeneous
        ParallelTaskOnStorageHomogeneousProfile data_staging ParallelTaskDataStagingBetweenStoragesProfile
        send recv ForkJoinCompositionProfile ParallelTaskMergeCompositionProfile""",
}
_TYPES = [name for names in _SPELLINGS.values() for name in names.split()]
_READERS = {_plain(name): reader for reader, names in _SPELLINGS.items() for name in names.split()}


def read_profile(fields: Fields, traces: TraceReader) -> Profile:
    kind = fields.name("type")
    exit_code = fields.whole("ret", -_LARGEST_EXIT_CODE, _LARGEST_EXIT_CODE) if fields.has("ret") else 0
    reader = _READERS.get(_plain(kind))
    if reader is None:
        if kind:
            fields.refuse(f"there is no profile type {quoted(kind)}; {did_you_mean(kind, _TYPES)}".rstrip("; "))
        return Unmodelled(kind)
    profile = reader(fields, traces)
    return dataclasses.replace(profile, exit_code=exit_code) if exit_code else profile
