import errno
import json
import os
import subprocess
import sys

import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tfenv import Env, errors, gfile, use_env

AS_ANOTHER_USER = """
import json, os, sys
from tfenv import Env, gfile

def refused(call):
    try:
        call()
    except PermissionError:
        return True
    return False

def look():
    env, missed = Env.default(), []
    return {
        "globs": [gfile.glob(pattern) for pattern in ("d/*/*.txt", "d/*/x.txt")],
        "walked": [row[0] for row in gfile.walk("d", onerror=missed.append)],
        "upwards": [row[0] for row in gfile.walk("d", topdown=False, onerror=id)],
        "loud": [refused(lambda: [*gfile.walk("d")]), refused(lambda: gfile.glob("d/b/*"))],
        "missed": [[type(error).__name__, error.filename] for error in missed],
        "env": [
            refused(lambda: env.get_matching_paths("d/*/*")),
            refused(lambda: [*env.walk("d")]),
        ],
    }

if os.getuid() == 0:
    look()  # The other user may be unable to read the modules that this imports.
    import tfenv.fs._log
    os.setuid(65534)
print(json.dumps(look()))
"""


def test_with_real_permissions(tmp_path):
    for name in "abc":
        (tmp_path / "d" / name).mkdir(parents=True)
        (tmp_path / "d" / name / "x.txt").touch()
    tmp_path.chmod(0o755)
    (tmp_path / "d/b").chmod(0)
    try:
        command = [sys.executable, "-c", AS_ANOTHER_USER]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    finally:
        os.chmod(tmp_path / "d/b", 0o755)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "globs": [["d/a/x.txt", "d/c/x.txt"]] * 2,
        "walked": ["d", "d/a", "d/c"],
        "upwards": ["d/a", "d/c", "d"],
        "missed": [["PermissionDeniedError", "d/b"]],
        "loud": [True, True],
        "env": [True, True],
    }


@pytest.fixture(params=["/tmp/d", "s3://bucket/d"])
def top(request, fake_env):
    for name in "abc":
        fake_env.recursively_create_dir(f"{request.param}/{name}")
        fake_env.write_file(f"{request.param}/{name}/x.txt", b"")
    return request.param


def test_with_faults(fake_env, top, caplog):
    fake_env.faults.add("*", f"{top}/b*", error=errno.EACCES)
    missed = []
    walked = [row[0] for row in gfile.walk(top, onerror=missed.append)]
    assert walked == [top, f"{top}/a", f"{top}/c"]
    assert [error.filename for error in missed] == [f"{top}/b"] and not caplog.messages
    for pattern in "*/*.txt", "*/x.txt":
        assert gfile.glob(f"{top}/{pattern}") == [f"{top}/a/x.txt", f"{top}/c/x.txt"]
        with pytest.raises(PermissionError):
            fake_env.get_matching_paths(f"{top}/{pattern}")
    assert f"Permission denied: '{top}/b'" in caplog.messages[0]


def test_a_refusal_is_not_taken_for_an_empty_directory(fake_env, top):
    fake_env.faults.add("*", f"{top}/b*", error=errno.EACCES)
    for call in lambda: [*gfile.walk(top)], lambda: gfile.glob(f"{top}/b/*.txt"):
        with pytest.raises(errors.PermissionDeniedError):
            call()
    assert gfile.glob(f"{top}/*/*.csv") == []


def test_other_failures_are_still_raised(fake_env, top):
    fake_env.faults.add("list", f"{top}/b", error=errno.EIO)
    for call in lambda: gfile.glob(f"{top}/*/*"), lambda: [*gfile.walk(top, onerror=print)]:
        with pytest.raises(errors.UnknownError):
            call()


def test_a_walk_of_a_store_reads_ahead(moto_endpoint):
    top = f"s3://bucket/{servers.unique_name()}"
    servers.put_empty_objects(moto_endpoint, top, [f"{a}/{b}/f" for a in "abc" for b in "wxyz"])
    with Proxy(moto_endpoint) as proxy:
        with use_env(Env(storage_options={"s3": servers.s3_options(proxy.endpoint)})) as env:
            rows = list(gfile.walk(top))
        assert (len(rows), len(proxy.requests)) == (16, 4)
        assert rows == list(env.walk(top))
