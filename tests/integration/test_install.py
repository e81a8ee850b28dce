"""The product as users get it: installed outside the checkout."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from support.broker import require
from support.manual import ROOT, blocks_of


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["readme", "git"])
def test_an_installed_copy_runs_a_job(source, fresh, tmp_path):
    require(os.environ.get("CI") or os.environ.get("CPLANE_TEST_INSTALL"), "a package index: set CPLANE_TEST_INSTALL=1")

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, env=fresh.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if source == "readme":
        shutil.copytree(ROOT, tmp_path, ignore=shutil.ignore_patterns(".*", "tests"), dirs_exist_ok=True)
        run("bash", "-ec", next(block.code for block in blocks_of(ROOT / "README.md") if block.installs))
        shutil.rmtree(tmp_path / "controlplane")
    else:
        require(shutil.which("git") and (ROOT / ".git").exists(), "git, and a checkout")
        run(sys.executable, "-m", "venv", ".venv")
        run(".venv/bin/pip", "install", f"git+{ROOT.as_uri()}")
        (tmp_path / "schemas").mkdir()  # A user's own folder of this name must not get in the way.
    assert run(".venv/bin/cplane", "run", "-n", "4", "hostname") == f"{socket.gethostname()}\n" * 4
    (package,) = tmp_path.glob(".venv/lib/*/site-packages/controlplane")
    assert all((package / name).exists() for name in ("py.typed", "dashboard/static/index.html"))
    assert "pip install '.[dashboard]'" in run("sh", "-c", ".venv/bin/cplane dashboard 2>&1; true")
