"""A private folder for one allocation, with its script and the commands that go on its PATH."""

import functools
import os
import re
import shlex
import shutil
import sys

from controlplane_agents.keeper.scratch import Scratch, remove_folder
from controlplane_agents.steps import caller
from controlplane_agents.steps.commands import TOOLS

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_FOLDER = re.compile(r".*/cplane-[0-9a-f]{16}-tools-[^/]*/bin")
_LONGEST_FIRST_LINE = 256
_LOGIN_SHELL = re.compile(r"\b(ba|da|k|z)?sh\s(.*\s)?(--login|-[a-z]*l[a-z]*)(\s|$)")
with open(caller.__file__, "rb") as _file:  # Now, since the user may be unable to read the installation.
    _CALLER = _file.read()


@functools.cache
def _python() -> str:
    own = os.path.realpath(sys.executable)
    is_usable = os.access(own, os.X_OK) and os.access(os.__file__, os.R_OK)
    return own if is_usable else shutil.which("python3", path=DEFAULT_PATH) or own


def with_tools(path: str, folder: str | None) -> str:
    """`folder` takes the place of any other job's or node's, or else comes first."""
    if folder is None and "-tools-" not in path:
        return path
    entries = [folder if _FOLDER.fullmatch(entry) else entry for entry in path.split(":")]
    return ":".join(entry for entry in (entries if folder in entries else [folder, *entries]) if entry is not None)


def _write(path: str, contents: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        file.write(contents)


class Tools:
    def __init__(self, scratch: Scratch) -> None:
        self._folder = folder = scratch.make_for_programs("tools")
        self.bin = f"{folder}/bin"
        try:
            os.mkdir(self.bin, 0o700)
            os.symlink(_python(), f"{folder}/python")  # A #! line can hold no space, and no long path.
            _write(f"{folder}/caller.py", _CALLER)
            starter = f"#!{folder}/python -IS\nimport sys\nsys.path.append({folder!r})\nimport caller\ncaller.main()\n"
            _write(f"{folder}/tool", os.fsencode(starter))
            for name in TOOLS:
                os.symlink("../tool", f"{self.bin}/{name}")
        except OSError:
            self.remove()
            raise

    def script_command(self, script: str) -> list[str]:
        """Its interpreter is named as the kernel would name it, so that an error can say which one is missing."""
        path = f"{self._folder}/script"
        _write(path, script.encode(errors="surrogateescape"))
        line = script.partition("\n")[0].removeprefix("#!").strip()
        interpreter = line.split(None, 1) or ["/bin/sh"]
        if _LOGIN_SHELL.search(line[:_LONGEST_FIRST_LINE]):
            # Its profile may replace PATH. The same shell must read the script, for the functions that it has defined.
            return [*interpreter, "-c", f"PATH={shlex.quote(self.bin)}:$PATH; . {shlex.quote(path)}", path]
        return [*interpreter, path]

    def remove(self) -> None:
        remove_folder(self._folder)
