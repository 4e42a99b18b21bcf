"""Input that is absurd is refused quickly, by name, or else simply works."""

import pytest

from tests.support import places
from tfenv import Env, gfile
from tfenv.errors import InvalidArgumentError
from tfenv.fs import RetryingFileSystem


@places.on("local", "fake", "fake-s3", "memory")
def test_a_path_of_half_a_million_segments(place):
    env, root = place
    path = root + "/a" * 500_000
    for call in (env.recursively_create_dir, env.read_file, lambda path: env.write_file(path, b"")):
        with pytest.raises(InvalidArgumentError, match=r"at most|too long"):
            call(path)
    assert env.get_children(root) == []


@places.on("s3", "sftp", "gcs", "azure")
def test_a_deadline_of_three_thousand_years(place):
    env, root = place
    scheme = root.partition(":")[0]
    env.register_file_system(
        scheme, RetryingFileSystem(env.get_file_system(scheme), deadline=10**11)
    )
    env.write_file(f"{root}/f", b"data")
    assert env.read_file(f"{root}/f") == b"data"


def test_other_waits_of_three_thousand_years(tmp_path):
    env = Env()
    assert env.start_thread(env.sleep, 0.01).join(timeout=10**11) is None
    assert env.schedule_after(10**11, int).cancel()
    with env.lock_file(tmp_path / "lock", timeout=10**11), env.new_thread_pool(1) as pool:
        assert pool.submit(int).result() == 0


@pytest.mark.parametrize("mode", [None, 3, b"w"])
@pytest.mark.parametrize("open_file", [Env().open, gfile.GFile])
def test_a_mode_that_is_not_text(tmp_path, open_file, mode):
    with pytest.raises(InvalidArgumentError, match=r"[Mm]ode"):
        open_file(tmp_path / "f", mode)
    assert not list(tmp_path.iterdir())
