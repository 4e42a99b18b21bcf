"""`pytfenv faults`, as a process."""

import json
import subprocess
import sys

import pytest

from tests.support.tracing import need_strace, tree

pytestmark = pytest.mark.slow
CHECK = 'grep -qx new f || { test "$TFENV_STATUS" != 0 -a ! -s "$TFENV_OUTPUT" && grep -qx old f; }'
SAVE = "echo new > t; mv t f; echo saved"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    need_strace()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/f").write_text("old\n")
    yield tmp_path / "data"
    assert tree(tmp_path / "data") == {"f": b"old\n"}


def faults(*words):
    command = [sys.executable, "-m", "tfenv", "faults", "data", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_script_with_set_e_passes():
    done = faults("--check", CHECK, "--", "sh", "-ec", SAVE)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("All ") and done.stdout.endswith(" trials passed.\n")


def test_one_without_it_is_caught():
    done = faults("--json", "--check", CHECK, "--", "sh", "-c", SAVE)
    verdict = json.loads(done.stdout)
    assert done.returncode == 1 and verdict["exhaustive"]
    [write] = [each for each in verdict["failures"] if "The write of 't'" in each["report"]]
    assert (write["status"], write["check_status"]) == (0, 1)
    assert f"by `sh -c '{SAVE}'`\nThe program then exited with status 0:" in write["report"]


@pytest.mark.parametrize(("then", "words"), [("sleep 600", "hung"), ("kill -9 $$", "crashed")])
def test_a_hang_or_a_crash_fails_its_trial(then, words):
    done = faults("--timeout", "4", "--check", "true", "--", "sh", "-c", f"true > t || {then}")
    assert done.returncode == 1 and f"The program then {words}" in done.stdout


@pytest.mark.parametrize(
    ("check", "script", "message"),
    [
        ("true", "true", "made no call"),
        ("true", "echo why >&2; exit 3", "exited with status 3 (why), though no call had failed"),
        ("false", "mkdir d", "The check fails even when no call does"),
        ("true", "rm {data}/f", "tried to change the real folder"),
        ("true", "test -e {data}.ran || mkdir d {data}.ran", "never made again"),
    ],
)
def test_what_would_make_a_pass_hollow_gives_2(data, check, script, message):
    done = faults("--check", check, "--", "sh", "-c", script.format(data=data))
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
