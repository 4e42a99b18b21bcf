"""Runs a user's suite where a loopback server plays production, and nothing else can be reached."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespace import ROOT, UNSHARE, why_mounting_fails

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [[], ["-n", "2", "-k", "test_on_the_fake"]], ids=["one-process", "xdist"]
)
def test_no_client_reaches_production(arguments):
    for library in ("deltalake", "joblib", "obstore", "polars", "smart_open"):
        pytest.importorskip(library)
    if reason := why_mounting_fails():
        pytest.skip(f"this user may not make a namespace: {reason}")
    command = [*UNSHARE, "--net", sys.executable, HERE / "only_loopback.py", sys.executable]
    command += ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *arguments]
    environ = {**os.environ, "POLARS_MAX_THREADS": "2"}
    done = subprocess.run(
        [*command, HERE / "sealed_suite.py"], cwd=ROOT, env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
