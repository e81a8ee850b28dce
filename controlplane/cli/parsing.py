"""The argument parser that every command starts from."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from controlplane.cli.terminal import say
from controlplane.client.client import Client
from controlplane.errors import Refused, UsageError
from controlplane_schemas.limits import MAX_NAME_LENGTH
from controlplane_schemas.units import whole_number

_Value = TypeVar("_Value")


def _formatter(prog: str) -> argparse.HelpFormatter:
    # With a fixed width, argparse does not import shutil.
    return argparse.HelpFormatter(prog, max_help_position=34, width=110)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(f"cplane {command}", usage, description, formatter_class=_formatter, allow_abbrev=False)
        self.add_argument("--broker", metavar="URL", help="amqp://..., amqps://... or unix:PATH")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_metrics(self) -> None:
        from controlplane.endpoints import parse_endpoint

        meaning = "serve /metrics and /health there (default host: the loopback)"
        self.add_argument("--metrics", type=checked(parse_endpoint), metavar="[HOST:]PORT", help=meaning)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def checked(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """An argparse type that keeps the parser's own message."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def count(highest: int, lowest: int = 1) -> Callable[[str], int]:
    return checked(whole_number(highest, lowest))


def short_text(text: str) -> str:
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise argparse.ArgumentTypeError(f"it must have 1 to {MAX_NAME_LENGTH} characters")
    return text


def client_for(options: argparse.Namespace) -> Client:
    return Client(options.broker, notify=say)


def ask_for_each(options: argparse.Namespace, requests: list[dict[str, Any]], harmless: str = "") -> int:
    """One refusal does not keep the others from being tried. A `harmless` one says that things are as wanted."""
    code = 0
    with client_for(options) as client:
        for call in client.session.complete(requests):
            try:
                call.result()
            except Refused as refusal:
                say(str(refusal))
                code = code or int(refusal.code != harmless)
    return code
