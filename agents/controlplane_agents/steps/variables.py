"""The variables that a batch script and its steps expect of Slurm."""

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.steps.hostlists import nodelist, tally
from controlplane_schemas.events.jobs import JobSpec
from controlplane_schemas.events.nodes import Launch
from controlplane_schemas.names import job_label

REMOTE_SHELL = "cplane-rsh"
MPI_DEFAULTS = {
    **{f"{hydra}_BOOTSTRAP": "rsh" for hydra in ("HYDRA", "I_MPI_HYDRA")},
    **{f"{hydra}_BOOTSTRAP_EXEC": REMOTE_SHELL for hydra in ("HYDRA", "I_MPI_HYDRA")},
    "OMPI_MCA_plm": "^slurm",
    "OMPI_MCA_plm_rsh_agent": REMOTE_SHELL,
    "PRTE_MCA_plm": "^slurm",
    "PRTE_MCA_plm_ssh_agent": REMOTE_SHELL,
}
"""The variables below would make MPI libraries look for Slurm's launcher and its PMI. These keep them from it."""


def without_slurm(environment: dict[str, str]) -> dict[str, str]:
    """Without what describes the job from which another was submitted."""
    return {
        name: value
        for name, value in environment.items()
        if MPI_DEFAULTS.get(name) != value and (name == "SLURM_CONF" or not name.startswith(("SLURM_", "SLURMD_")))
    }


def for_job(spec: JobSpec, launch: Launch, layout: Layout, user: tuple[str, int, int]) -> dict[str, str]:
    """A script may change these for its steps."""
    extent, index, attempt = launch["extent"], launch.get("index"), launch.get("attempt", 1)
    facts = {
        **dict.fromkeys(("JOB_ID", "JOBID"), job_label(layout.job, index)),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), nodelist(extent["nodes"])),
        **dict(zip(("JOB_USER", "JOB_UID", "JOB_GID"), user, strict=True)),
        "JOB_NUM_NODES": len(extent["nodes"]),
        "JOB_CPUS_PER_NODE": tally(extent["cpus"]),
        "JOB_RESERVATION": spec.get("reservation"),
        "CLUSTER_NAME": layout.cluster,
        "ARRAY_JOB_ID": None if index is None else layout.job,
        "ARRAY_TASK_ID": index,
        "RESTART_COUNT": attempt - 1 or None,
    }
    return {**spec["batch"]["variables"], **_named(facts)}


def for_part(spec: JobSpec, launch: Launch, layout: Layout, gpus: list[str]) -> dict[str, str]:
    extent, each = launch["extent"], spec.get("cpus_per_task")
    cpus = extent["cpus"][extent["nodes"].index(layout.node)]
    facts: dict[str, object] = {
        "JOB_NAME": spec.get("name"),
        "NODEID": layout.position,
        "GTIDS": ",".join(map(str, layout.ranks)),
        "GPUS_ON_NODE": len(gpus) or None,
        "CPUS_ON_NODE": cpus,
    }
    if layout.is_script:
        facts.update(
            NNODES=len(extent["nodes"]), TASKS_PER_NODE=tally(extent["tasks"]), JOB_GPUS=",".join(gpus) or None
        )
    else:
        facts.update(
            dict.fromkeys(("STEP_ID", "STEPID"), layout.slurm_step),
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), layout.size),
            **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(layout.nodes)),
            **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), tally(layout.counts)),
            STEP_NODELIST=nodelist(layout.nodes),
            STEP_GPUS=",".join(gpus) or None,
            CPUS_ON_NODE=each * len(layout.ranks) if each and not spec.get("exclusive") else cpus,
        )
    return {**_named(facts), "SLURMD_NODENAME": layout.node}


def for_rank(rank: int, local_rank: int) -> dict[str, str]:
    return {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_rank)}


def _named(facts: dict[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for name, value in facts.items() if value is not None}
