"""`use_env(fsspec=True)` and the ini option `tfenv_fsspec`."""

import asyncio
import subprocess
import sys

import fsspec
import fsspec.generic
import pytest

from tests.support.places import tree
from tests.support.servers import s3_options, unique_name
from tfenv import Env, use_env
from tfenv.testing import FakeEnv


def write(url, data=b"data", **options):
    with fsspec.open(url, "wb", **options) as file:
        file.write(data)


def test_every_scheme_but_the_local_one_reaches_the_env_for_the_block(tmp_path):
    before, env = dict(fsspec.registry), FakeEnv()
    env.register_file_system("mine", FakeEnv().get_file_system("s3"))
    urls = ["s3a://b/k", "gcs://b/k", "abfs://c@one.dfs.core.windows.net/k", "memory://k"]
    urls += ["ssh://me@host:2222/d/k", "mine://b/k"]
    with use_env(env, real_cloud=True):
        assert dict(fsspec.registry) == before
    with use_env(env, fsspec=True):
        for url in [*urls, f"{tmp_path}/real", f"file://{tmp_path}/url"]:
            write(url)
    assert [env.read_file(url) for url in urls] == [b"data"] * len(urls)
    assert tree(Env(), str(tmp_path)) == {"real": b"data", "url": b"data"}
    assert {name: fsspec.registry[name] for name in before} == before
    assert "mine" not in fsspec.registry and not fsspec.filesystem("memory").exists("k")


def test_blocks_may_end_in_any_order():
    before = fsspec.get_filesystem_class("s3")
    first, second = (use_env(FakeEnv(), fsspec=True) for _ in range(2))
    first.__enter__()
    env = second.__enter__()
    first.__exit__(None, None, None)
    write("s3://b/k")
    second.__exit__(None, None, None)
    assert env.file_exists("s3://b/k") and fsspec.get_filesystem_class("s3") is before


@pytest.mark.parametrize(
    "url",
    [
        "s3://b/d/k",
        "gs://b/d/k/",
        "memory://d/k",
        "sftp://me:pw@host:2222/d/k",
        "abfs://c@one.dfs.core.windows.net/d/k",
        "az://c/d/k",
        "https://host/d/k?x=1",
    ],
)
def test_a_view_parses_a_url_as_the_class_that_it_stands_in_for(url):
    def parsed():
        kind = fsspec.get_filesystem_class(url.partition(":")[0])
        return kind._strip_protocol(url).rstrip("/"), kind._get_kwargs_from_urls(url)

    theirs = parsed()
    with use_env(FakeEnv(), fsspec=True):
        assert parsed() == theirs


@pytest.mark.parametrize("chain", ["simplecache", "filecache", "blockcache"])
def test_chained_urls(chain, tmp_path):
    for name in ("first", "second"):  # fsspec would keep the first wrapper, with its Env.
        with use_env(FakeEnv(), fsspec=True) as env:
            env.write_file(f"s3://b/{name}", b"data")
            options = {chain: {"cache_storage": str(tmp_path)}}
            with fsspec.open(f"{chain}::s3://b/{name}", **options) as file:
                assert file.read() == b"data"


def test_a_transaction_holds_back_what_is_opened_by_url():
    with use_env(FakeEnv(), fsspec=True) as env, fsspec.filesystem("s3").transaction:
        write("s3://b/k")
        assert not env.file_exists("s3://b/k")
    assert env.read_file("s3://b/k") == b"data"


def test_awaitable_forms_and_a_clear_error_on_fsspecs_own_loop():
    with use_env(FakeEnv(), fsspec=True):
        write("s3://b/d/k")
        fs = fsspec.filesystem("s3", asynchronous=True)
        assert asyncio.run(fs._cat_file("b/d/k", start=1)) == b"ata"
        with pytest.raises(OSError, match="copy_tree"):
            fsspec.generic.rsync("s3://b/d", "s3://b/e")


def test_a_real_env_serves_every_scheme_and_takes_its_own_view_back(moto_endpoint):
    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    with use_env(env, fsspec=True):
        write(url := f"s3://bucket/{unique_name()}", b"new")
        write(memory := f"memory://{unique_name()}")
        env.register_file_system("s3", fsspec.filesystem("s3"))
    assert (env.read_file(url), env.read_file(memory)) == (b"new", b"data")


TESTS = """
import fsspec, pytest

def check(env):
    fsspec.filesystem("memory").pipe("k", b"data")
    assert env.file_exists("memory://k")

def test_fake(fake_env):
    check(fake_env)

def test_simulated(sim_env):
    check(sim_env)

@pytest.mark.explore(runs=3)
def test_explored(sim_env):
    check(sim_env)
"""


@pytest.mark.slow
def test_the_ini_option_sets_it_for_the_fixtures(pytester):
    pytester.makepyfile(TESTS)
    pytester.runpytest_subprocess().assert_outcomes(failed=3)
    pytester.makeini("[pytest]\ntfenv_fsspec = true")
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


def test_without_it_fsspec_is_not_imported():
    code = "import sys, tfenv\nwith tfenv.use_env(tfenv.Env()): assert 'fsspec' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
