"""Offers PMIx to one step, or if there is no libpmix, makes sure that a rank which needs it fails the job."""

import asyncio
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from controlplane_agents.bootstrap.pmix import PmixSession
from controlplane_agents.bootstrap.step import Bootstrap
from controlplane_agents.keeper import pmix_decoy
from controlplane_agents.keeper.children import Children
from controlplane_agents.keeper.pmix_process import SYSTEM_LIBRARY, NoPmix, PmixProcess, PmixProcesses, libraries_near
from controlplane_agents.keeper.services import Owner
from controlplane_schemas import causes

_LIBRARY_VARIABLE = "CPLANE_PMIX_LIBRARY"
_REMEDY = f"install libpmix2 4.2 or later there, put Open MPI's bin folder on PATH, or set {_LIBRARY_VARIABLE}"


class PmixStep:
    def __init__(self, bootstrap: Bootstrap, owner: Owner) -> None:
        self.major: int | None = None
        self._bootstrap = bootstrap
        self._layout = bootstrap.layout
        self._fail = owner.fail
        self._session = PmixSession(bootstrap, owner.complain)
        self._process: PmixProcess | None = None
        self._decoy: asyncio.Server | None = None

    async def open(
        self, servers: PmixProcesses, children: Children, scratch: str, env: dict[str, str]
    ) -> dict[str, str]:
        """The variables for its ranks, but for PMIX_RANK."""
        chosen, layout = env.get(_LIBRARY_VARIABLE), self._layout
        try:
            return await self._register(servers.get(chosen or SYSTEM_LIBRARY), scratch)
        except NoPmix as error:
            why = str(error)
        programs = (os.path.join(layout.cwd, program["argv"][0]) for program in layout.programs)
        folders = [*map(os.path.dirname, (*programs, sys.executable)), *env.get("PATH", "").split(":")]
        for library in [] if chosen else await children.call(partial(libraries_near, folders)):
            try:
                return await self._register(servers.get(library), scratch)
            except NoPmix as error:
                why = str(error)
        return await self._set_decoy(f"needs PMIx, and node {layout.node} cannot serve it: {why}; {_REMEDY}")

    async def _register(self, process: PmixProcess, scratch: str) -> dict[str, str]:
        layout = self._layout
        description = {
            "key": layout.key,
            "size": layout.size,
            "nodes": layout.nodes,
            "map": layout.ranks_by_position,
            "ranks": layout.ranks,
            "app_sizes": [program["tasks"] for program in layout.programs],
            "scratch": scratch,
        }
        variables = await process.open(description, self)
        self._process, self.major = process, process.major
        self._bootstrap.hub.modex[layout.step] = partial(process.fetch, layout.key)
        return {**variables, "PMIX_SERVER_TMPDIR": scratch, "PMIX_SYSTEM_TMPDIR": scratch}

    async def _set_decoy(self, what: str) -> dict[str, str]:
        def on_greeting(greeting: bytes) -> None:
            if pmix_decoy.names_step(greeting, self._layout.key):
                self._fail(causes.node_fault("failed", "no_pmix", self._layout.node, f"the program {what}"))

        self._decoy = await pmix_decoy.listen(on_greeting)
        return pmix_decoy.variables(self._decoy, self._layout.key)

    def upcall(self, message: dict[str, Any], reply: Callable[..., None]) -> None:
        self._session.take(message, reply)

    def server_died(self, is_needed: bool) -> None:
        """A step that has never used it need not fail."""
        assert self._process
        self._bootstrap.hub.modex.pop(self._layout.step, None)
        if is_needed or self._session.connected:
            message = f"libpmix failed on node {self._layout.node}: {self._process.failure}"
            self._fail(causes.node_fault("failed", "pmix_crashed", self._layout.node, message))

    def close(self) -> None:
        self._bootstrap.hub.modex.pop(self._layout.step, None)
        if self._process:
            self._process.close(self._layout.key)
        if self._decoy:
            self._decoy.close()
