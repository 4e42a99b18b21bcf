"""What a fake does while it is the default Env, so that no test passes wrongly."""

import asyncio
import errno
import multiprocessing
import os
import sys

import fsspec
import pytest

from tfenv import Env, errors, gfile, use_env
from tfenv.fs import RetryingFileSystem
from tfenv.testing import FakeEnv, explore, simulate
from tfenv.testing._seal.guards import Guard


def is_sealed():
    return os.environ.get("AWS_ACCESS_KEY_ID") == "tfenv"


def test_real_cloud_lifts_the_seal():
    seen, before = [], dict(os.environ)
    for more in ({}, {"real_cloud": True}):
        with use_env(FakeEnv(), **more):
            seen.append(is_sealed())
        with simulate(**more):
            seen.append(is_sealed())
        explore(lambda env: seen.append(is_sealed()), runs=1, **more)
    assert seen == [True] * 3 + [False] * 3
    with use_env(FakeEnv()):
        with use_env(Env(), real_cloud=True), use_env(FakeEnv()):
            assert dict(os.environ) == before
        assert is_sealed()
    assert dict(os.environ) == before
    with pytest.raises(errors.InvalidArgumentError), use_env(FakeEnv(), real_cloud="no"):
        pass


def test_blocks_may_end_in_any_order():
    first, second, finders = use_env(FakeEnv()), use_env(FakeEnv()), [*sys.meta_path]
    first.__enter__()
    env = second.__enter__()
    first.__exit__(None, None, None)
    (fs := fsspec.filesystem("gs")).pipe("bucket/a", b"new")
    assert is_sealed() and env.read_file("gs://bucket/a") == b"new"
    second.__exit__(None, None, None)
    assert not is_sealed() and sys.meta_path == finders
    with pytest.raises(errors.FailedPreconditionError, match="outlived"):
        fs.cat("bucket/a")


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://my.bucket.s3.eu-west-1.amazonaws.com/a?b", "/my.bucket/a?b"),
        ("https://s3.s3.dualstack.us-east-1.amazonaws.com/a", "/s3/a"),
        ("https://s3-us-west-2.amazonaws.com/bucket/a", "/bucket/a"),
        ("https://bucket.s3.cn-north-1.amazonaws.com.cn/", "/bucket/"),
        ("https://bucket.named.test/a", "/bucket/a"),
        ("http://in-a-profile.test:9000/bucket/a", "/bucket/a"),
        ("https://named.test:9000/bucket/a", None),
        ("https://sqs.us-east-1.amazonaws.com/", None),
        ("https://point-1.s3-accesspoint.us-east-1.amazonaws.com/a", None),
    ],
)
def test_where_a_real_url_is_on_the_fake(url, path, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\nendpoint_url = http://in-a-profile.test:9000\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    endpoint = type("Endpoint", (), {"url": "http://127.0.0.1:1"})
    assert Guard(endpoint, {"AWS_ENDPOINT_URL": "https://named.test"}).path_on_fake(url) == path


@pytest.mark.parametrize("through_fsspec", [False, True])
def test_a_crash_state_is_the_default_while_it_is_current(through_fsspec):
    with use_env(FakeEnv(), fsspec=through_fsspec) as env:
        with env.record() as run:
            env.write_file("/tmp/a", b"")
            env.write_file("memory://b", b"")
        seen = set()
        for state in run.crash_states():
            assert Env.default() is state.env
            assert not (through_fsspec and fsspec.filesystem("memory").exists("b"))
            seen.add(gfile.exists("/tmp/a"))
        assert seen == {False, True} and Env.default() is env
        unfinished = run.crash_states()
        assert next(unfinished).env is Env.default()
    assert type(Env.default()) is Env and not is_sealed()
    assert next(unfinished).env is not Env.default()


def test_a_crash_whose_result_is_used_passes(fake_env):
    assert fake_env.crash().now_seconds() == 0
    with use_env(fake_env.crash()):
        assert gfile.listdir("/tmp") == []


@pytest.mark.slow
def test_the_plugin(pytester):
    pytester.makepyfile("""
        import os, pytest

        def is_sealed():
            return os.environ.get("AWS_ACCESS_KEY_ID") == "tfenv"

        def drop_a_writer(env):
            env.new_writable_file("s3://bucket/a", atomic=True).append(b"lost")

        def test_unused_crash(fake_env):
            restarted = fake_env.crash()

        def test_unused_crash_in_the_simulator(sim_env):
            sim_env.crash()

        def test_dropped_writer(fake_env):
            drop_a_writer(fake_env)

        @pytest.mark.explore(runs=2)
        def test_dropped_writer_explored(sim_env):
            drop_a_writer(sim_env)

        @pytest.mark.tfenv(real_cloud=False)
        def test_a_mock_outlasts_the_fixture(monkeypatch, fake_env):
            assert is_sealed()
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "mine")

        def test_the_option_lifts_the_seal_and_nothing_was_left(fake_env):
            assert not is_sealed()
    """)
    result = pytester.runpytest_subprocess("-o", "tfenv_real_cloud=true")
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(
        ["*crash() was never used, at *restarted = fake_env.crash()*", "*bytes were discarded*"]
    )


@pytest.mark.slow
def test_a_run_that_takes_no_fixture_loads_nothing(pytester):
    pytester.makepyfile("""
        import sys

        def test_plain():
            assert not [name for name in sys.modules if name.startswith("tfenv.testing._s3")]
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def _write_in_child(path):
    env = Env.default()
    assert env.read_file("/tmp/shard") == b"rows"
    with pytest.raises(errors.FailedPreconditionError, match="forked process"):
        env.write_file(path, b"new")
    with use_env(FakeEnv()) as own:
        own.write_file(path, b"new")


@pytest.mark.parametrize("path", ["/tmp/shard", "/tmp/new", "s3://bucket/new"])
def test_a_forked_worker_reads_the_fake_and_cannot_write(fake_env, path):
    fake_env.write_file("/tmp/shard", b"rows")
    worker = multiprocessing.get_context("fork").Process(target=_write_in_child, args=[path])
    worker.start()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.slow
def test_a_fork_servers_workers_are_sealed_only_inside_a_block():
    def workers_key():
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(os.getenv, ["AWS_ACCESS_KEY_ID"])

    assert workers_key() != "tfenv"
    with use_env(FakeEnv()):
        assert workers_key() == "tfenv"
    assert workers_key() != "tfenv"


@pytest.mark.slow
def test_a_new_worker_is_sealed_without_importing_tfenv(fake_env):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(os.getenv, ["AWS_ACCESS_KEY_ID"]) == "tfenv"
        assert "tfenv.testing._seal" not in pool.apply(eval, ["[*__import__('sys').modules]"])


@pytest.mark.slow
def test_an_older_worker_is_sealed_for_each_task():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with use_env(FakeEnv()):
            assert pool.map(os.getenv, ["AWS_ACCESS_KEY_ID"]) == ["tfenv"]
        assert pool.apply(os.getenv, ["AWS_ACCESS_KEY_ID"]) != "tfenv"


def test_a_delay_and_a_retry_pass_inside_to_thread(fake_env):
    fake_env.clock.stall_timeout = 1
    retrying = RetryingFileSystem(fake_env.get_file_system("s3"), clock=fake_env.clock)
    fake_env.register_file_system("s3", retrying)
    fake_env.faults.add("close", error=errno.EAGAIN, delay=3, nth=1)
    asyncio.run(asyncio.to_thread(fake_env.write_file, "s3://bucket/a", b"new"))
    assert fake_env.read_file("s3://bucket/a") == b"new"
    assert fake_env.now_nanos() > 3e9


@pytest.mark.parametrize(
    "bucket",
    [
        *("s3://Upper", "s3://under_score", "s3://-a", "s3://a..b", "s3://10.0.0.1"),
        *("s3://" + "a" * 64, "gs://Upper", "gs://a b", "az://a.b", "az://a--b"),
    ],
)
def test_a_bucket_name_that_the_service_refuses(fake_env, bucket):
    for write in (fake_env.write_file, fake_env.put_object):
        with pytest.raises(errors.InvalidArgumentError, match="bucket's name"):
            write(f"{bucket}/a", b"")
    for allowed in ("s3://a.b-c", "gs://under_score", "az://$web"):
        fake_env.write_file(f"{allowed}/a", b"")
