"""Puts a backup in the place of a manager's store."""

import contextlib
import os
import shutil
import tempfile

from controlplane.errors import ControlPlaneError
from controlplane.journal.seat import IDENTITY, STORE
from controlplane.store.sqlite import Store, StoreError
from controlplane_agents.runtime.files import try_lock


def restore_into(folder: str, backup: str) -> str | None:
    """Returns the folder in which what was there before is kept."""
    os.makedirs(folder, 0o700, exist_ok=True)
    lock = try_lock(os.path.join(folder, "lock"))
    if lock is None:
        raise ControlPlaneError(f"a manager is using {folder}; stop it first, as with `cplane local stop`")
    with open(lock), tempfile.TemporaryDirectory(dir=folder) as scratch:
        incoming = os.path.join(scratch, STORE)
        with open(backup, "rb") as source, open(os.open(incoming, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target)
        _check(incoming, backup)
        old = [name for name in (IDENTITY, STORE, f"{STORE}-wal", f"{STORE}-shm") if os.path.exists(f"{folder}/{name}")]
        kept = tempfile.mkdtemp(prefix="replaced-", dir=folder) if old else None
        for name in old:
            os.rename(f"{folder}/{name}", f"{kept}/{name}")
        os.rename(incoming, os.path.join(folder, STORE))
    return kept


def _check(path: str, backup: str) -> None:
    try:
        with contextlib.closing(Store(path, check_all=True)) as store:
            if store.position() is None:
                raise StoreError("it is empty")
    except StoreError as error:
        fault = str(error).replace(path, "file").partition(";")[0]
        raise ControlPlaneError(f"{backup} is not a backup that can be used: {fault}; nothing was changed") from None
