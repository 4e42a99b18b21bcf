"""`FakeEnv.each_fault`."""

import contextlib
import errno
import re
import signal
import threading

import boto3
import pytest
from botocore.config import Config

from tfenv import Env, errors
from tfenv.testing import FakeEnv


def test_an_atomic_write_passes_with_a_cut_after_each_trial(fake_env):
    fake_env.write_file("/tmp/f", b"old")
    failed = []
    for trial in fake_env.each_fault(lambda env: env.write_file("/tmp/f", b"new", atomic=True)):
        assert Env.default() is trial.env is not fake_env
        assert trial.env.get_children("/tmp") == ["f"]
        for env in trial.env, *(state.env for state in trial.crash_states()):
            assert env.read_file("/tmp/f") in [b"new"] + [b"old"] * bool(trial.error), trial
        failed.append((str(trial).split()[1], trial.error and trial.error.errno))
    assert {(op, errno.ENOSPC) for op in ("open", "write", "sync", "close", "rename")} <= {*failed}
    assert Env.default() is fake_env and fake_env.read_file("/tmp/f") == b"old"


def test_a_write_in_place_is_caught_with_its_line():
    (fake := FakeEnv()).write_file("/tmp/f", b"old")
    trials = fake.each_fault(lambda env: Env.default().write_file("/tmp/f", b"new"))
    [report] = [str(trial) for trial in trials if not trial.env.read_file("/tmp/f")]
    assert report.startswith("The write of '/tmp/f' failed with ENOSPC")
    assert "test_each_fault.py:" in report and "raised ResourceExhaustedError" in report


def test_a_retried_sync_is_caught_by_a_cut_after_it():
    def save(env):
        env.write_file("/tmp/f", b"new")
        for _ in range(2):
            with contextlib.suppress(OSError), env.new_appendable_file("/tmp/f") as file:
                file.sync()
                break
        env.sync_dir("/tmp")

    reports = [
        str(state)
        for trial in FakeEnv().each_fault(save)
        for state in trial.crash_states()
        if not trial.error and state.env.read_file("/tmp/f") != b"new"
    ]
    assert reports and all(report.startswith("The sync of '/tmp/f' failed") for report in reports)


def test_a_copy_has_all_that_the_fake_has_now():
    fake = FakeEnv(now=50)
    fake.mount("/run", type="tmpfs", capacity=10)
    paths = ["/run/a", "/tmp/unsynced", "memory://b", "s3://c/d"]
    for path in paths:
        fake.write_file(path, b"x")
    version = fake.file_info("s3://c/d").version
    trials = fake.each_fault(lambda env: env.create_dir("/tmp/d"))
    fake.delete_file("/run/a")
    [trial] = trials
    assert [trial.env.read_file(path) for path in paths] == [b"x"] * 4
    assert (trial.env.fs_type("/run"), trial.env.now_seconds()) == ("tmpfs", 50)
    assert trial.env.file_info("s3://c/d").version == version


def test_each_write_to_a_store_also_loses_its_reply():
    def count_once(env):
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                env.write_file("s3://b/n", env.read_file("s3://b/n") + b"+")
                break

    (fake := FakeEnv()).write_file("s3://b/n", b"")
    [twice] = [t for t in fake.each_fault(count_once) if t.env.read_file("s3://b/n") == b"++"]
    assert "close of 's3://b/n' took effect, but its reply was lost" in str(twice)


@pytest.mark.slow
@pytest.mark.parametrize("is_careful", [True, False])
@pytest.mark.parametrize(
    ("library", "method"), [("pandas", "to_csv"), ("pandas", "to_parquet"), ("polars", "write_csv")]
)
def test_a_manifest_after_another_clients_failed_upload(fake_env, library, method, is_careful):
    upload = getattr(pytest.importorskip(library).DataFrame({"n": [1]}), method)

    def job(env):
        with contextlib.suppress(*[Exception] * (not is_careful)):
            upload("s3://lake/part")
        env.write_file("s3://lake/manifest", b"part")

    reports = [
        str(trial).splitlines()
        for trial in fake_env.each_fault(job)
        if trial.env.file_exists("s3://lake/manifest")
        and not trial.env.file_exists("s3://lake/part")
    ]
    assert [call for call, _, _ in reports] == [
        f"The {step} of 's3://lake/part' failed with EACCES (Permission denied)"
        for step in ("open", "write", "close")
        if not is_careful
    ]
    for _, line, _ in reports:
        assert re.search(r'another client, during .*test_each_fault.py:\d+: upload\("s3:', line)


@pytest.mark.slow
def test_another_clients_reads_fail_and_its_writes_lose_their_replies(fake_env):
    config = Config(retries={"total_max_attempts": 1})
    s3 = boto3.Session().client("s3", config=config)
    fake_env.write_file("s3://b/old", b"data")

    def move(env):
        s3.put_object(
            Bucket="b", Key="new", Body=s3.get_object(Bucket="b", Key="old")["Body"].read()
        )
        s3.delete_object(Bucket="b", Key="old")

    seen = [
        (str(trial).split()[1], "lost" in str(trial), trial.env.get_children("s3://b"))
        for trial in fake_env.each_fault(move)
        if trial.error
    ]
    assert seen == [
        *((step, False, ["old"]) for step in ("open", "read", "open", "write", "close")),
        ("close", True, ["new", "old"]),
        ("delete", False, ["new", "old"]),
        ("delete", True, ["new"]),
    ]


@pytest.mark.slow
def test_the_works_own_repeat_of_a_request_succeeds(fake_env):
    s3 = boto3.Session().client("s3")

    def upload(env):
        for _ in range(2):
            with contextlib.suppress(s3.exceptions.ClientError):
                s3.put_object(Bucket="b", Key="a", Body=b"data")
                break

    assert [t.env.read_file("s3://b/a") for t in fake_env.each_fault(upload)] == [b"data"] * 4


def test_a_hang_is_reported_and_pytests_timer_is_kept():
    def work(env):
        try:
            env.create_dir("/tmp/d")
        except OSError:
            threading.Event().wait()

    handler, (left, _) = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    with pytest.raises(AssertionError, match=r"(?s)mkdir of '/tmp/d'.*create_dir.*hung"):
        list(FakeEnv().each_fault(work, timeout=0.3))
    assert signal.getsignal(signal.SIGALRM) is handler
    assert signal.getitimer(signal.ITIMER_REAL)[0] == pytest.approx(left, abs=30)


def test_what_would_make_a_pass_hollow_is_refused():
    fake, runs = FakeEnv(), []

    def only_once(env):
        runs.append(env.create_dir("/tmp/d") if not runs else None)

    for work, words in [
        (lambda env: fake.file_exists("/tmp"), "made no call"),
        (lambda env: env.read_file("/absent"), "even when no call does"),
        (only_once, "1 of 1 calls were never made again"),
    ]:
        with pytest.raises(errors.FailedPreconditionError, match=words):
            list(fake.each_fault(work))
    fake.register_file_system("mine", fake.get_file_system("memory"))
    with pytest.raises(errors.FailedPreconditionError, match="Register them inside the work"):
        fake.each_fault(print)
