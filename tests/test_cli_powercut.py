"""`pytfenv powercut`, as a process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import termios

import pytest

from tests.support.tracing import ends_soon, need_strace, tree
from tfenv.testing._trace.recording import why_mounting_fails

COUNTS = 'test "$(cat n)" -ge "$(wc -l < "$TFENV_OUTPUT")" || { echo "n is $(cat n)"; exit 3; }'
POWERCUT = [sys.executable, "-m", "tfenv", "powercut"]


def saving(after_write="", after_rename=""):
    step = f"echo $i > t$i; {after_write} mv t$i n; {after_rename} echo saved $i"
    return ["sh", "-c", f"cd data; for i in 1 2 3; do {step}; done"]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    need_strace()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/n").write_text("0\n")
    return tmp_path / "data"


def powercut(*words):
    return subprocess.run([*POWERCUT, *words], capture_output=True, text=True)


@pytest.mark.slow
def test_a_safe_program_passes(data):
    done = powercut("data", "--check", COUNTS, "--", *saving("sync t$i;", "sync .;"))
    assert (done.returncode, done.stderr) == (0, "saved 1\nsaved 2\nsaved 3\n")
    assert done.stdout == "The check passed in 25 states. No other is possible.\n"
    assert tree(data) == {"n": b"3\n"}


@pytest.mark.slow
def test_failures_are_grouped_by_cause_with_the_plainest_of_each(data):
    done = powercut("data", "--limit", "150", "--check", COUNTS, "--", *saving())
    first, second, summary = done.stdout.split("\n\n")
    assert done.returncode == 1
    assert first.startswith("Cause 1 of 2") and first.count("  lost ") == 1
    assert any(f"Because the file '{data}/t{i}' was never synced" in first for i in "123")
    assert f"Because the directory '{data}' was never synced" in second
    assert "can leave this state.\n  The check exited with status 3:\n    n is 0" in second
    assert summary.startswith("The check failed in")


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["30", "300"])
def test_losses_that_the_check_does_not_mind_are_not_blamed(limit):
    noise = "for i in $(seq 40); do echo $i >> log; echo $i > other-$i; done"
    script = f"cd data; echo 1 > new; {noise}; mv new n"
    done = powercut(
        "data", "--json", "--limit", limit, "--check", "grep -qx . n", "--", "sh", "-c", script
    )
    [cause] = json.loads(done.stdout)["causes"]
    assert cause["report"].count("Because") == 1
    assert "/data/new' was never synced" in cause["report"]


@pytest.mark.slow
def test_an_update_in_place_is_not_put_down_to_a_missing_sync():
    script = "cd data; echo x > other; : > n; sync n; echo 1 > new; sync new; mv new n"
    done = powercut("data", "--check", "test -s n", "--", "sh", "-c", script)
    assert done.stdout.startswith("Cause 1 of 1")
    assert "Because" not in done.stdout and "No sync can mend this" in done.stdout


@pytest.mark.slow
def test_the_program_is_told_to_use_no_colours_and_no_pager(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    done = powercut("data", "--check", "true", "--", "sh", "-c", "mkdir data/d; echo $TERM $PAGER")
    assert done.stderr == "dumb cat\n"


@pytest.mark.slow
def test_a_process_that_still_runs_is_warned_of():
    os.mkfifo("hold")
    script = "mkdir data/d; (read line < hold) > /dev/null 2>&1 &"
    done = powercut("data", "--json", "--check", "true", "--", "sh", "-c", script)
    with open("hold", "w"):
        [running] = json.loads(done.stdout)["warnings"]
    assert running.endswith("still ran as the recording ended")


@pytest.mark.slow
def test_a_check_that_names_the_real_folder_sees_the_state_or_is_refused(data):
    script = "cd data; echo 1 > new; mv new n"
    done = powercut("data", "--check", f"grep -q . {data}/n", "--", "sh", "-c", script)
    if why_mounting_fails(str(data)):
        assert done.returncode == 2 and "read the real folder" in done.stderr
    else:
        assert done.returncode == 1 and "/data/new' was never synced" in done.stdout


@pytest.mark.slow
def test_a_check_that_hangs_fails_its_state():
    check = "test ! -d d || sleep 600"
    done = powercut(
        "data", "--timeout", "2", "--model=kill", "--check", check, "--", "mkdir", "data/d"
    )
    assert done.returncode == 1 and "The check had not ended after 2 seconds" in done.stdout


@pytest.mark.slow
def test_a_program_that_is_killed_is_checked():
    script = "cd data; echo 1 > new; mv new n; kill -9 $$"
    done = powercut("data", "--check", "grep -q . n", "--", "sh", "-c", script)
    assert done.returncode == 1 and "killed by signal 9" in done.stderr


@pytest.mark.slow
def test_jobs_run_side_by_side_and_give_the_same_verdict(data, tmp_path):
    os.mkfifo("meet")  # The checks of two states each wait here for the other.
    meet = (
        f"if test -d e; then echo > {tmp_path}/meet; elif test -d d; then cat {tmp_path}/meet; fi"
    )
    words = ["--model=kill", "--check", meet, "--", "mkdir", "data/d", "data/e"]
    assert powercut("data", "--jobs", "2", "--timeout", "30", *words).returncode == 0
    outputs = set()
    for jobs in "13":
        (data / "n").write_text("0\n")
        words = ["--jobs", jobs, "--limit", "30", "--check", COUNTS, "--", *saving()]
        outputs.add(powercut("data", *words).stdout)
    assert len(outputs) == 1 and "Cause 2 of 2" in outputs.pop()


@pytest.mark.slow
def test_json(data):
    done = powercut("data", "--json", "--limit=20", "--check", COUNTS, "--", *saving("sync t$i;"))
    verdict = json.loads(done.stdout)
    [cause] = verdict.pop("causes")
    assert verdict == {"states": 20, "exhaustive": False, "failed": cause["states"], "warnings": []}
    assert cause["printed"].startswith("saved 1\n")
    assert (cause["check_status"], cause["check_output"][:5]) == (3, "n is ")
    assert "lost the rename" in cause["report"]


@pytest.mark.slow
def test_pythons_prints_count_without_a_flush_and_its_arguments_are_its_own():
    script = "import os, sys; print(*sys.argv[1:]); os.mkdir('data/d')"
    check = '! test -d d || grep -qx -e "--json -- -h" "$TFENV_OUTPUT"'
    done = powercut(
        "data", "--check", check, "--", sys.executable, "-c", script, "--json", "--", "-h"
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_checks_output_is_shown_as_text_and_only_its_end():
    check = r"test -d d || exit 0; seq 100; printf '\033[2J\377'; rm -r $PWD; false"
    done = powercut("data", "--check", check, "--", "mkdir", "data/d")
    assert "    100\n    \\x1b[2J" in done.stdout and "    50\n" not in done.stdout
    assert "No sync can mend this" in done.stdout


@pytest.mark.slow
def test_a_program_that_changes_nothing_is_refused():
    done = powercut("data", "--check", "true", "--", "true")
    assert done.returncode == 2 and "This recording saw no change" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data --check true", "must follow --"),
        ("data -- true", "required: --check"),
        ("data --check true --limit 0 -- true", "at least 1"),
        ("absent --check true -- true", "No such file or directory: '"),
        ("data --check true -- no-such-program", "No such file or directory: 'no-such-program'"),
        ("data --check= -- true", "an empty command"),
        ("data --check ./absent.sh -- mkdir data/d", "The check cannot be run"),
        ("data --check false -- mkdir data/d", "fails on the untouched folder"),
        ("data --check true --timeout 0 -- true", "seconds above 0"),
        ("data --check true -- false", "The program exited with status 1"),
        ("data --check true -- mv data moved", "was itself moved"),
    ],
)
def test_wrong_usage_or_a_failed_recording_gives_2(words, message):
    done = powercut(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_terminal_shows_progress():
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    command = [*POWERCUT, "data", "--check", "sleep 0.15", "--", "mkdir", "data/d"]
    subprocess.run(command, stderr=writer, check=True)
    os.close(writer)
    shown = b""
    with open(reader, "rb", 0) as terminal, contextlib.suppress(OSError):
        while piece := terminal.read(4096):
            shown += piece
    assert b"checked: 2 states" in shown


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["program", "check"])
def test_sigterm_leaves_no_process_and_no_copy(stage, tmp_path):
    os.mkfifo(signal_file := tmp_path / "running")
    wait = f'sleep 1; echo $$ "$PWD" > {signal_file}; exec sleep 60'
    check, program = ("true", wait) if stage == "program" else (wait, "mkdir data/d")
    with subprocess.Popen([*POWERCUT, "data", "--check", check, "--", "sh", "-c", program]) as tool:
        pid, directory = signal_file.read_text().split()
        tool.send_signal(signal.SIGTERM)
        assert tool.wait() == 143
    assert ends_soon(int(pid))
    assert os.path.exists(directory) == (stage == "program")
