import os
import subprocess
import sys

import pytest

from tests.support.namespace import ROOT
from tests.support.servers import KEY, SECRET, unique_name

EXAMPLE = ROOT / "examples" / "checkpoints.py"


@pytest.mark.slow
def test_it_runs():
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert output == "kept [3, 4, 5] and resumed ['embed', 'head', 'norm'] from step 5\n"


@pytest.mark.slow
def test_it_resumes_on_a_bucket(moto_endpoint):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    variables = os.environ | keys | {"AWS_ENDPOINT_URL": moto_endpoint}
    command = [sys.executable, EXAMPLE, f"s3://bucket/{unique_name()}"]
    for kept in ("[3, 4, 5]", "[8, 9, 10]"):
        assert kept in subprocess.check_output(command, text=True, env=variables)


@pytest.mark.slow
def test_its_tests_pass(pytester):
    pytester.makepyfile(test_example=EXAMPLE.read_text())
    pytester.runpytest_subprocess().assert_outcomes(passed=10, warnings=0)


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["env.sync_dir(parent)", "env.sync_dir(directory)"])
def test_its_tests_notice_a_missing_sync(pytester, sync):
    pytester.makepyfile(test_example=EXAMPLE.read_text().replace(sync, "pass"))
    result = pytester.runpytest_subprocess("-k", "power_cut")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*Because the directory '/tmp*' was never synced*"])
