"""Where local state lives, and which cluster to use: from a flag, the environment, the user's file or the machine's."""

import os
import re
from typing import Any, NamedTuple

from controlplane.errors import UsageError
from controlplane_schemas.units import parse_routing, parse_time

MACHINE_FILE = "/etc/controlplane/settings.toml"
DEFAULT_PATIENCE_SECONDS = 30.0
_KEYS = ("broker", "patience", "routing")
_LARGEST_FILE = 65536


class Settings(NamedTuple):
    broker: str | None
    """One address or a list of them, as text. None for the embedded cluster."""
    patience: float
    routing: str | None

    def __repr__(self) -> str:
        return "Settings(...)"  # The broker's URL holds a password.


def _folder(xdg_variable: str, default: str) -> str:
    if home := os.environ.get("CPLANE_HOME"):
        return os.path.abspath(os.path.expanduser(home))
    base = os.environ.get(xdg_variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "controlplane")


def home() -> str:
    return _folder("XDG_STATE_HOME", "~/.local/state")


def health_folder() -> str:
    return os.path.join(home(), "health")


def user_file() -> str:
    return os.path.join(_folder("XDG_CONFIG_HOME", "~/.config"), "settings.toml")


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def load(broker: str | None = None) -> Settings:
    if broker is not None and not broker.strip():
        raise UsageError("the broker is empty; give amqp://..., amqps://... or unix:PATH")
    named = os.environ.get("CPLANE_SETTINGS")
    values = read_file(named) if named else {**read_file(MACHINE_FILE), **read_file(user_file())}
    if named and "broker" not in values:
        raise UsageError(f"CPLANE_SETTINGS names {named}, which is missing or sets no broker")
    values.update((key, value) for key in _KEYS if (value := os.environ.get(f"CPLANE_{key.upper()}", "").strip()))
    patience = parse_time(values["patience"]) if "patience" in values else DEFAULT_PATIENCE_SECONDS
    routing = parse_routing(values["routing"]) if "routing" in values else None
    broker = (broker or values.get("broker", "")).strip()
    if broker.startswith("unix:") and any(mark in broker for mark in ("://", ";unix:", ",unix:")):
        raise UsageError("a gateway's socket cannot be one of a list; give unix:PATH alone, or only amqp:// URLs")
    return Settings(broker or None, patience or float("inf"), routing)


def read_file(path: str) -> dict[str, str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UsageError(f"cannot read the settings in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"the settings in {path} are not UTF-8 text; save them as that") from None
    if len(text) > _LARGEST_FILE:
        raise UsageError(f"the settings in {path} are longer than the limit of {_LARGEST_FILE:,} characters")
    import tomllib

    try:
        return _beside(path, _checked(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the settings in {path} are not valid: {error}") from None


def _beside(path: str, values: dict[str, str]) -> dict[str, str]:
    """A certificate's relative path starts at the settings file, so that the two can be copied anywhere together."""
    if "cacertfile=" not in values.get("broker", ""):
        return values
    from urllib.parse import quote

    folder = quote(os.path.dirname(os.path.abspath(path)), errors="surrogateescape")
    return {**values, "broker": re.sub(r"(?<=[?&]cacertfile=)(?!/|%2[Ff]|$)", f"{folder}/", values["broker"])}


def _checked(table: dict[str, Any]) -> dict[str, str]:
    """A key that was silently ignored would send work to the wrong cluster."""
    values: dict[str, str] = {}
    for written, value in table.items():
        key = written.lower()
        if key not in _KEYS:
            raise ValueError(f"there is no setting {written[:40]!r}; there are {', '.join(_KEYS)}")
        if key in values:
            raise ValueError(f"{key} is set twice")
        if key == "broker" and isinstance(value, list) and all(isinstance(url, str) and url.strip() for url in value):
            value = ";".join(url.strip() for url in value)
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{key} must be text in quotes, and not empty")
        if key != "broker":
            (parse_time if key == "patience" else parse_routing)(value)
        values[key] = value
    return values
