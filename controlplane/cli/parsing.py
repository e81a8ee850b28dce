"""The argument parser that every command starts from."""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from controlplane.cli.terminal import screen_size
from controlplane.errors import UsageError
from controlplane_schemas.limits import MAX_NAME_LENGTH
from controlplane_schemas.spelling import did_you_mean
from controlplane_schemas.units import whole_number

_Value = TypeVar("_Value")
_WIDEST_HELP = 110


def _formatter(prog: str) -> argparse.HelpFormatter:
    # Given a width, argparse does not import shutil.
    width = min(_WIDEST_HELP, screen_size(1).columns - 1) if os.isatty(1) else _WIDEST_HELP
    return argparse.HelpFormatter(prog, max_help_position=width // 3, width=width)


class HelpShown(SystemExit):
    """It has the parser, from which completion learns the command's flags."""

    def __init__(self, parser: "Parser") -> None:
        super().__init__(0)
        self.parser = parser


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(f"cplane {command}", usage, description, formatter_class=_formatter, allow_abbrev=False)
        self.actions: Mapping[str, tuple[str, str]] = {}
        """For a command that has them, by name: the operands and the summary."""
        self.add_argument("--broker", metavar="URL", help="amqp://..., amqps://... or unix:PATH")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_metrics(self) -> None:
        from controlplane.endpoints import parse_endpoint

        meaning = "serve /metrics and /health there (default host: the loopback)"
        self.add_argument("--metrics", type=checked(parse_endpoint), metavar="[HOST:]PORT", help=meaning)

    def error(self, message: str) -> NoReturn:
        remedy = self._guess(message) or f"see `{self.prog} --help`"
        raise UsageError(message if message.endswith("?") else f"{message}; {remedy}")

    def _guess(self, message: str) -> str:
        if flag := re.match(r"unrecognized arguments:.*? (--?[^\s=]{2,})", message):
            return did_you_mean(flag[1], (name for each in self._actions for name in each.option_strings))
        if choice := re.search(r"invalid choice: '(.*?)'", message):
            return did_you_mean(choice[1], (name for each in self._actions for name in each.choices or ()))
        return ""

    def format_help(self) -> str:
        from controlplane.cli.examples import EXAMPLES

        spelled = {f"{name} {operands}": summary for name, (operands, summary) in self.actions.items()}
        width = max(map(len, spelled), default=0)
        sections = {
            "actions": [f"{words:<{width}}  {summary}" for words, summary in spelled.items()],
            "examples": [f"{self.prog} {words}" for words in EXAMPLES.get(self.prog.partition(" ")[2], ())],
        }
        more = ("\n  ".join([f"\n{title}:", *lines]) + "\n" for title, lines in sections.items() if lines)
        return "".join([super().format_help(), *more])

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown(self)


def choose_action(
    command: str, description: str, actions: Mapping[str, tuple[str, str]], words: list[str]
) -> tuple[str, Parser, list[str]]:
    """The action that `words` name, a parser for it, and the other words."""
    at = 2 if words[:1] == ["--broker"] else int("".join(words[:1]).startswith("--broker="))
    action = "".join(words[at : at + 1])
    if action in ("-h", "--help"):
        overview = Parser(command, description, f"cplane {command} ACTION ...")
        overview.actions = actions
        overview.parse_args([action])
    if action not in actions:
        guess = did_you_mean(action, actions)
        raise UsageError(
            f"`cplane {command}` has no action {action[:40]!r}; {guess}"
            if guess
            else f"`cplane {command}` takes one of {', '.join(actions)}"
        )
    summary = actions[action][1]
    return action, Parser(f"{command} {action}", f"{summary[0].upper()}{summary[1:]}."), words[:at] + words[at + 1 :]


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
