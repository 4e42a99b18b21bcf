"""What is too large is refused, and what has too many states is sampled fairly."""

import os
import tempfile

import pytest

from tests.support.namespace import in_private_namespace, mounted
from tests.support.tracing import failures, sync, tree, trees
from tfenv import errors
from tfenv.testing import record
from tfenv.testing._trace import limits


def test_too_many_bytes_are_refused_before_any_is_read(folder):
    with open(folder / "sparse", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(errors.ResourceExhaustedError, match="may hold 2 GiB"), record(folder):
        pytest.fail("the block ran")


def test_too_many_entries_are_refused(folder, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ENTRIES", 3)
    with record(folder):
        for name in "abc":
            (folder / name).touch()
    (folder / "d").touch()
    with pytest.raises(errors.ResourceExhaustedError, match="and 3 entries"), record(folder):
        pytest.fail("the block ran")


@pytest.mark.parametrize("grow", [os.ftruncate, lambda fd, size: os.pwrite(fd, b"x", size)])
def test_a_huge_hole_is_refused_even_if_it_is_gone_by_the_end(folder, grow):
    with (
        pytest.raises(errors.ResourceExhaustedError, match=r"may write 2 GiB.*/f'"),
        record(folder),
        open(folder / "f", "wb") as file,
    ):
        grow(file.fileno(), 1 << 40)
        os.unlink(folder / "f")


def test_the_log_stops_at_its_limit_and_the_program_goes_on(folder, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LOG_BYTES", 4_000_000)
    with (
        pytest.raises(errors.ResourceExhaustedError, match="limit of 4,000,000 bytes"),
        record(folder),
    ):
        (folder / "a").write_bytes(bytes(1_000_000))
        (folder / "b").write_bytes(b"whole")
    assert tree(folder)["b"] == b"whole"


def record_with_a_small_disk_for_the_log(folder):
    with mounted(folder.parent / "small", "-t", "tmpfs", "-o", "size=1m", "none") as small:
        tempfile.tempdir = str(small)
        with pytest.raises(errors.ResourceExhaustedError) as caught, record(folder):
            (folder / "f").write_bytes(bytes(1 << 20))
    return str(caught.value)


@pytest.mark.slow
def test_a_full_disk_for_the_log_is_named(folder):
    assert "Set TMPDIR" in in_private_namespace(record_with_a_small_disk_for_the_log, folder)


def record_around_a_mount(folder):
    with mounted(folder / "memory", "-t", "tmpfs", "none") as memory:
        with pytest.raises(errors.InvalidArgumentError) as caught, record(folder):
            pass
        with record(memory) as run:
            (memory / "d").mkdir()
            sync(memory)
            run.mark(1)
        return str(caught.value), trees(run, marks=(1,))


@pytest.mark.slow
def test_a_mount_inside_is_refused_and_a_folder_in_memory_counts_as_a_disk(folder):
    refusal, found = in_private_namespace(record_around_a_mount, folder)
    assert refusal.endswith(f"another is mounted in it: '{folder}/memory'")
    assert found == [{"d": None}]


@pytest.mark.slow
def test_past_the_limit_the_sample_is_spread_over_all_cuts_and_is_the_same_each_time(folder):
    with record(folder) as run, open(folder / "log", "wb", 0) as log:
        sync(folder)
        for step in range(500):
            log.write(b"%d\n" % step)
            run.mark(step)
    states = list(run.crash_states(limit=200))
    assert (len(states), run.exhaustive) == (200, False)
    assert {len(state.marks) // 50 for state in states} == {*range(11)}
    assert [*map(str, states)] == [*map(str, run.crash_states(limit=200))]


@pytest.mark.slow
def test_a_long_row_of_writes_is_joined_but_never_across_a_sync_or_a_seek(folder):
    with record(folder) as run, open(folder / "f", "wb", 0) as file:
        sync(folder)
        for number in range(900):
            file.write(number.to_bytes(2) * 4096)
            if number == 300:
                os.fsync(file.fileno())
                synced = (folder / "f").read_bytes()
                run.mark(1)
            elif number == 600:
                file.seek(5, os.SEEK_CUR)
    states = [state for state in run.crash_states(60) if state.marks]
    assert any("made in 128 calls" in str(state) for state in states)
    assert all((state.path / "f").read_bytes().startswith(synced) for state in states)


@pytest.mark.slow
def test_a_short_risk_among_thousands_of_writes_is_in_a_small_sample(folder):
    (folder / "f").write_bytes(bytes(3000))
    with record(folder) as run, open(folder / "new", "wb", 0) as file:
        for _ in range(3000):
            file.write(b"x")
        os.replace(folder / "new", folder / "f")
        os.fsync(file.fileno())
    [report, *_] = failures(run, lambda path, _: (path / "f").stat().st_size == 3000, limit=50)
    assert "was not synced until later" in report
