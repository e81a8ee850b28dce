"""The product as users get it: installed outside the checkout."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.broker import require

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(source, fresh, tmp_path):
    require(os.environ.get("CI") or os.environ.get("CPLANE_TEST_INSTALL"), "a package index: set CPLANE_TEST_INSTALL=1")

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, env=fresh.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("controlplane-*.whl")
    else:
        require(shutil.which("git") and (ROOT / ".git").exists(), "git, and a checkout")
        package = f"git+{ROOT.as_uri()}"
    run("venv/bin/pip", "install", package)
    (tmp_path / "schemas").mkdir()  # A user's own folder of this name must not get in the way.
    assert run("venv/bin/cplane", "run", "-n", "4", "hostname") == f"{socket.gethostname()}\n" * 4
    assert str(tmp_path / "venv") in run("venv/bin/python", "-c", "import controlplane; print(controlplane.__file__)")
