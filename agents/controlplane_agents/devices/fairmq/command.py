"""The program's command line: the user's words, with properties as options, and what the adapter must decide."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from controlplane_agents.devices.controlled import DeviceError

SEVERITIES = (
    *("trace", "debug4", "debug3", "debug2", "debug1", "debug", "detail", "info", "state"),
    *("warn", "warning", "important", "alarm", "error", "critical", "fatal", "nolog"),
)
RESERVED = {
    "control": "the topology drives the program",
    "color": "the adapter reads the program's log",
    "log-to-file": "it would hide the program's state; its log is in `cplane topo logs`",
    **dict.fromkeys(("mq-config", "channel-config", "config-key"), "channels are defined in the topology"),
}
_ACTIONS = ("help", "version", "print-options", "print-channels")
_TAGGED = ("low", "medium", "high", "veryhigh")  # The verbosities that show a line's severity.
# NAME:VALUE:TYPE:DESCRIPTION, where the value and the description may hold colons too.
_NUMBER = r"(?:(?:un)?signed |long )*(?:char|short|int|long|float|double)"
_TYPE = rf"<unknown>|\[unidentified_type\]|string|bool|boost::filesystem::path|vector<[^>]+>|{_NUMBER}"
_OPTION = re.compile(rf"^([^\s:]+):(.*?):({_TYPE}):", re.MULTILINE)
# The array keeps the command from a script that uses `set` or `shift`.
_SOURCE = (
    'cplane_words=("$@"); set --; . "$0" </dev/null; FAIRMQ_SEVERITY=${cplane_words[0]} exec "${cplane_words[@]:1}"'
)


def split_options(words: Sequence[str], names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """The words without the options `names`, and the values that those had."""
    flags = {f"--{name}": name for name in names}
    rest, found = [], {}
    ahead = list(reversed(words))
    while ahead:
        flag, equals, value = (word := ahead.pop()).partition("=")
        if flag not in flags:
            rest.append(word)
        else:
            found[flags[flag]] = ahead.pop() if not equals and ahead and not ahead[-1].startswith("--") else value
    return rest, found


def describe_exit(name: str, code: int, errors: Iterable[str]) -> str:
    # The last error often repeats an earlier one, behind this preamble.
    reasons = dict.fromkeys(re.sub(r"^Uncaught exception reached the top of \w+: ", "", each) for each in errors)
    how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"{name} {how}" + (f": {'; '.join(reasons)}" if reasons else "")


def _find_script(name: str) -> str:
    folders = [""] if "/" in name else [*os.get_exec_path(), ""]
    for folder in folders:
        if os.path.isfile(path := os.path.join(folder, name)) and os.access(path, os.R_OK):
            return os.path.abspath(path)
    raise DeviceError(f"the environment script {name} is missing or unreadable" + ("" if "/" in name else " on PATH"))


class Command:
    def __init__(self, argv: Sequence[str], properties: Mapping[str, str]) -> None:
        for key in properties:
            if key in RESERVED or key in _ACTIONS:
                raise DeviceError(f"{key} cannot be set: {RESERVED.get(key, 'the program would print and exit')}")
            if not re.fullmatch(r"\w[^\s=\0]*", key) or "\0" in properties[key]:
                raise DeviceError(f"{key!r} cannot be set: it does not fit on a command line")
        self.name = Path(argv[0]).name
        self.properties = dict(properties)
        words, given = split_options(argv[1:], {*RESERVED, *properties, "severity", "verbosity"})
        self.dropped = [key for key in ("control", "log-to-file", "config-key") if key in given]
        # FairMQ lets the variable override the option. A property is more specific than either.
        wanted = properties.get("severity") or os.environ.get("FAIRMQ_SEVERITY") or given.get("severity") or "info"
        self.severity = wanted.lower()
        if self.severity not in SEVERITIES:
            raise DeviceError(f"severity must be one of {', '.join(SEVERITIES)}, not {wanted!r}")
        # States are logged at `state`, and rates at `info`. The adapter leaves out what the user did not ask for.
        logged = min(self.severity, "info", key=SEVERITIES.index)
        verbosity = properties.get("verbosity") or given.get("verbosity") or "medium"
        if verbosity not in _TAGGED and "verbosity" in properties:
            raise DeviceError(f"verbosity must be one of {', '.join(_TAGGED)}, not {verbosity!r}")
        options = {**properties, "severity": logged, "verbosity": verbosity if verbosity in _TAGGED else "low"}
        self.argv = [argv[0], *words]
        for key, value in {**options, "control": "interactive", "color": "false"}.items():
            self.argv += [f"--{key}={value}"] if value else [f"--{key}", ""]  # Boost rejects `--key=`.
        self._env = {**os.environ, "FAIRMQ_SEVERITY": logged}
        if script := os.environ.get("CPLANE_ENV_SCRIPT"):
            self.argv = [shutil.which("bash") or "/bin/bash", "-c", _SOURCE, _find_script(script), logged, *self.argv]

    def start(self, *more: str, stdout: int, stderr: int | None = None) -> tuple[subprocess.Popen[bytes], int]:
        """The process, and the way to its standard input."""
        reader, keys = os.pipe()
        try:
            # It holds the writing end too: at the end of its input, FairMQ would repeat the last key for ever.
            return subprocess.Popen(
                [*self.argv, *more], stdin=reader, stdout=stdout, stderr=stderr, env=self._env, pass_fds=[keys]
            ), keys
        except OSError as error:
            os.close(keys)
            raise DeviceError(f"cannot start {self.argv[0]}: {error.strerror}") from None
        finally:
            os.close(reader)

    def options(self, seconds: float) -> dict[str, str | None] | None:
        """Have the program check this command line, which it does before it builds a device.

        Returns its options, with None for each that has no value; or None if it took longer than `seconds`.
        """
        with open(os.memfd_create("options"), errors="replace") as output:
            process, keys = self.start("--print-options", stdout=output.fileno(), stderr=subprocess.STDOUT)
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                return None
            finally:
                os.close(keys)
            output.seek(0)
            text = output.read()
        if code:
            lines = [line for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines() if line.strip()]
            errors = [line.partition("[ERROR] ")[2] for line in lines if "[ERROR] " in line]
            raise DeviceError(describe_exit(self.name, code, (errors or lines)[-3:]))
        listed = {name: None if kind == "<unknown>" else value for name, value, kind in _OPTION.findall(text)}
        if "mq-config" not in listed:
            raise DeviceError(
                f"{self.name} does not list FairMQ's options when given --print-options. A wrapper must pass its "
                'arguments on, and a program that is no FairMQ device needs kind = "process"'
            )
        return {name: value for name, value in listed.items() if name not in RESERVED and name not in _ACTIONS}
