"""Pins the names and the pickles of the version in pyproject.toml: python -m tests.released.pin"""

import base64
import contextlib
import errno
import pickle
import tomllib
from pathlib import Path

import fsspec

from tests.support.wrappers import Unchanged
from tests.test_surface import surface
from tfenv import Env, ThreadOptions, errors
from tfenv.cache import ExpiringLRUCache, cached
from tfenv.fs import (
    CachingFileSystem,
    Capabilities,
    DirEntry,
    FileInfo,
    FileStatistics,
    FsInfo,
    MirrorResult,
    RetryingFileSystem,
    WriteOptions,
)
from tfenv.testing import DeadlockError, Exploration, ScheduleFailure

# Nothing connects here. The test puts the port of a real server in this one's place.
PORT = 10101
ENDPOINT = f"http://127.0.0.1:{PORT}"
OPTIONS = {
    "s3": {"endpoint_url": ENDPOINT, "key": "test", "secret": "test", "deadline": 20},
    "gs": {"endpoint_url": ENDPOINT, "token": "anon", "project": "test"},
    "sftp": {
        "host": "127.0.0.1",
        "port": PORT,
        "username": "test",
        "password": "s3cret/word",
        "allow_agent": False,
        "look_for_keys": False,
        "host_key_policy": "auto_add",
    },
}


def wrapped(*wrappers):
    """An Env with these wrappers, innermost first, around each of its backends."""
    env = Env(storage_options=OPTIONS)
    for scheme in ("file", "memory", "s3", "gs", "sftp", "http"):
        fs = env.get_file_system(scheme)
        for wrapper in wrappers:
            fs = wrapper(fs)
        env.register_file_system(scheme, fs)
    with contextlib.suppress(errors.InvalidArgumentError):
        env.stat("sftp:///\ud800")  # The name is refused after a session is set up, unconnected.
    return env


def caching(fs):
    return CachingFileSystem(fs, max_age=3600, block_size=4)


def retrying(fs):
    return RetryingFileSystem(fs, deadline=2)


def registered():
    env = Env()
    env.register_file_system("data", fsspec.filesystem("dir", path="/d", target_protocol="memory"))
    env.register_file_system("scratch", fsspec.filesystem("memory"))
    s3 = fsspec.filesystem("s3", endpoint_url=ENDPOINT, key="test", secret="test")
    env.register_file_system("minio", s3)
    return env


def since_1_1():
    """A user's wrapper around Azure, views, and the cache of a function that has a grace."""
    key = base64.b64encode(b"a dummy key for the tests").decode()
    account = f"AccountName=tests;AccountKey={key};BlobEndpoint={ENDPOINT}/tests"
    env = Env(storage_options={"az": {"connection_string": account}, "s3": OPTIONS["s3"]})
    env.register_file_system("az", Unchanged(env.get_file_system("az")))
    return {
        "azure": env,
        "backend": env.get_file_system("s3"),
        "view": env.as_fsspec("memory"),
        "cache": cached(max_age=5, stale_if_error=7)(abs).cache,
    }


def raised(call, *arguments):
    try:
        call(*arguments)
    except errors.OpError as error:
        return error
    raise AssertionError(f"{call} did not fail")


def every_error():
    env = Env()
    file = env.new_writable_file("memory://f")
    file.close()
    pool = env.new_thread_pool(1)
    pool.shutdown()
    incomplete = errors.PermissionDeniedError("refused", errno=errno.EPERM, filename="/d/f")
    incomplete.undeleted_files, incomplete.undeleted_dirs = 3, 2
    kinds = [getattr(errors, name) for name in errors.__all__ if name != "Code"]
    return {
        **{kind.__name__: kind("the reason", filename="/d/f") for kind in kinds},
        "directory": raised(env.read_file, "/"),
        "not a directory": raised(env.get_children, "/dev/null"),
        "closed": raised(file.append, b"data"),
        "shut down": raised(pool.submit, int),
        "incomplete": incomplete,
        "deadlock": DeadlockError("all are waiting"),
        "schedule": ScheduleFailure("a race", "a token"),
    }


def results():
    cache = ExpiringLRUCache(max_age=5)
    cache.insert("key", "value")
    cache.get("key")
    return [
        FileStatistics(3, 10**18, False),
        DirEntry("name", True, True),
        FsInfo(type="nfs", mount_point="/data", options=("rw",), is_network=True, free_bytes=7),
        cache.stats(),
        errors.Code.NOT_FOUND,
    ]


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    folder = Path(__file__).with_name(version)
    folder.mkdir(exist_ok=True)
    (folder / "surface.txt").write_text("".join(line + "\n" for line in surface()))
    threads = ThreadOptions(stack_size=1 << 20, daemon=True)
    for name, value in {
        "options": Env(thread_options=threads, storage_options=OPTIONS),
        "backends": wrapped(),
        "caching_over_retrying": wrapped(retrying, caching),
        "retrying_over_caching": wrapped(caching, retrying),
        "registered": registered(),
        "cache": ExpiringLRUCache(30, 2, clock=Env().clock, max_size=10, size_of=len),
        "errors": every_error(),
        "results": results(),
        "since_1_1": since_1_1(),
        "results_since_1_1": [
            FileInfo("s3://b/k", 3, 10**18, False, "v1", "text/plain", {"step": "7"}),
            Exploration(12, exhaustive=True),
        ],
        "since_2_0": [
            Env(storage_options={"s3": {"deadline": 2}, "s3://bucket": OPTIONS["s3"]}),
            FileInfo("s3://b/k", 3, 10**18, False, headers={"Cache-Control": "no-cache"}),
            MirrorResult(copied=["new"], deleted=["old"]),
            WriteOptions(content_type="text/plain", if_version="v1"),
            Capabilities(stages_writes=True),
        ],
    }.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
