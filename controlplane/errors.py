"""The errors that the Client raises. Each message gives the cause and, where there is one, the remedy."""

from controlplane_schemas.errors import ControlPlaneError as ControlPlaneError
from controlplane_schemas.errors import UsageError as UsageError


class Refused(ControlPlaneError):
    """The cluster answered, and said no. `code` is a stable name for the reason."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(ControlPlaneError):
    """Nothing answered in time. `maybe_applied` says whether a command could have taken effect even so."""

    def __init__(self, message: str, maybe_applied: bool = False) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied
