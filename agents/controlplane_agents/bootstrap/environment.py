"""The variables through which parallel libraries learn of their peers and their network."""

from controlplane_agents.bootstrap.layout import Layout
from controlplane_agents.bootstrap.stepmap import Place
from controlplane_schemas.events.keeper import Network

LOOPBACK = "127.0.0.1"
_INHERITED = ("PMI_", "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_", "TORCHELASTIC_", "OMPI_MCA_schizo")
_INTERFACE_VARIABLES = (
    "OMPI_MCA_btl_tcp_if_include",
    "NCCL_SOCKET_IFNAME",
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
    "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
)
_SHARED_MEMORY_USERS = ("btl_vader", "btl_sm", "osc_sm", "osc_rdma")


def without_identity(submitted: dict[str, str]) -> dict[str, str]:
    """A job that is submitted from a rank must not take that rank's identity, or its folders, for its own."""
    if "PMI_RANK" not in submitted and "PMIX_RANK" not in submitted:
        return submitted
    stale = (name for name in submitted if name.startswith(_INHERITED) or name.endswith("_backing_directory"))
    return {name: submitted[name] for name in submitted.keys() - set(stale)}


def on_one_machine(places: list[Place]) -> bool:
    return all(place["machine"] == places[0]["machine"] for place in places)


def for_step(layout: Layout, attempt: int, places: list[Place]) -> dict[str, str]:
    size = str(layout.size)
    return {
        "PMI_SIZE": size,
        "MPIR_CVAR_PMI_VERSION": "1",  # Or MPICH 5 refuses to choose between PMI-1 and PMIx.
        "MPIR_CVAR_INIT_SKIP_PMI_BARRIER": "0",  # Or it waits in shared memory for a rank that has left.
        **({"PMI_SPAWNED": "1"} if layout.origin and layout.origin["keys"] else {}),
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": str(len(layout.ranks)),
        "GROUP_WORLD_SIZE": str(len(layout.nodes)),
        "GROUP_RANK": str(layout.position),
        "NODE_RANK": str(layout.position),
        "MASTER_ADDR": LOOPBACK if on_one_machine(places) else places[0]["address"],
        "MASTER_PORT": str(places[0]["port"]),
        "TORCHELASTIC_RUN_ID": layout.key,
        "TORCHELASTIC_RESTART_COUNT": str(attempt - 1),
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def for_rank(rank: int, local_rank: int, offers_pmix: bool) -> dict[str, str]:
    names = ("PMI_RANK", "RANK", "ROLE_RANK", *(["PMIX_RANK"] if offers_pmix else ()))
    return {**dict.fromkeys(names, str(rank)), "LOCAL_RANK": str(local_rank)}


def network_defaults(network: Network, places: list[Place], is_whole_job: bool) -> dict[str, str]:
    """The user's own settings win over these."""
    defaults = {}
    if is_whole_job and on_one_machine(places):
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
        if len(places) > 1:  # Open MPI leaves the loopback out, and a machine may have nothing else.
            defaults["OMPI_MCA_btl_tcp_if_include"] = "lo"
    elif interface := network["interface"]:
        # Gloo would use the host name, which many systems resolve to the loopback. The others choose well alone.
        defaults["GLOO_SOCKET_IFNAME"] = interface
        defaults.update(dict.fromkeys(_INTERFACE_VARIABLES if network["chosen"] else (), interface))
    if network["ports"]:
        first, last = network["ports"]
        for family in ("v4", "v6"):
            defaults[f"OMPI_MCA_btl_tcp_port_min_{family}"] = str(first)
            defaults[f"OMPI_MCA_btl_tcp_port_range_{family}"] = str(last - first + 1)
        defaults["FI_TCP_PORT_LOW_RANGE"], defaults["FI_TCP_PORT_HIGH_RANGE"] = str(first), str(last)
        defaults["UCX_TCP_PORT_RANGE"] = f"{first}-{last}"
        defaults["MPIR_CVAR_CH3_PORT_RANGE"] = f"{first}:{last}"
    return defaults


def open_mpi(scratch: str, crowded: bool) -> dict[str, str]:
    return {
        "OMPI_MCA_schizo": "^orte",  # Or Open MPI 4 ignores PMIx, and runs each rank as a job of its own.
        **({"OMPI_MCA_mpi_oversubscribe": "1"} if crowded else {}),  # A waiting rank then yields its CPU.
        **shared_memory_folders(scratch),
    }


def shared_memory_folders(scratch: str) -> dict[str, str]:
    return {f"OMPI_MCA_{component}_backing_directory": scratch for component in _SHARED_MEMORY_USERS}
