"""Daemon logs: JSON lines on stderr, or readable lines when that is a terminal."""

import logging
import sys

import structlog

from controlplane_schemas.events.fields import LogLevel

_ORDER = {name: at for at, name in enumerate(("debug", "info", "warning", "error", "critical"))}
_levels: dict[str, LogLevel] = {}
"""By component: several may share a process."""


def level_of(component: str) -> LogLevel:
    return _levels.get(component, "info")


def set_level(component: str, level: LogLevel) -> None:
    _levels[component] = level


def _filter(_: object, method: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
    if _ORDER.get(method, len(_ORDER)) < _ORDER[level_of(event.get("component", ""))]:
        raise structlog.DropEvent
    return event


def configure(colours: bool) -> None:
    renderers: list[structlog.typing.Processor] = (
        [structlog.dev.ConsoleRenderer(colors=colours, exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        *renderers,
    ]
    structlog.configure(
        processors=[_filter, *processors],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors]
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING)
    # pika logs a traceback for each failure that it also raises, and those are reported with their remedy.
    logging.getLogger("pika").setLevel(logging.CRITICAL + 1)
