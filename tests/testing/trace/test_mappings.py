"""Writes through mappings: what a sync has saved survives, and the rest goes page by page."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.tracing import checked, contents, libc, sync
from tfenv.testing import record

PAGE = 4096
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def firsts(run, **options):
    """Return the first byte of each page of the file, in each state."""
    return {data[::PAGE] for data in contents(run, "f", **options)}


@pytest.fixture
def file(folder):
    (folder / "f").write_bytes(b"." * 2 * PAGE)
    with open(folder / "f", "r+b", 0) as file:
        yield file


@pytest.mark.parametrize("maps_early", [True, False])
@pytest.mark.parametrize(
    ("save", "left"),
    [
        (lambda mapped, file: mapped.flush(), {b"ab"}),
        (lambda mapped, file: os.fsync(file.fileno()), {b"ab"}),
        (lambda mapped, file: mapped.flush(PAGE, 1), {b"ab", b".b"}),
        (lambda mapped, file: None, {b"ab", b"a.", b".b", b".."}),
    ],
)
def test_a_sync_saves_the_pages_that_it_covers(folder, file, maps_early, save, left):
    early = mmap.mmap(file.fileno(), 0) if maps_early else None
    with record(folder) as run, early or mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0], mapped[PAGE] = b"ab"
        save(mapped, file)
        run.mark(1)
    assert firsts(run, marks=(1,)) == left


def test_each_sync_has_the_bytes_of_its_own_moment(folder, file):
    with record(folder) as run, mmap.mmap(file.fileno(), 0) as mapped:
        for number in range(100):
            mapped[0] = number
            mapped.flush()
        mapped[PAGE] = 0
    found = [(s.path / "f").read_bytes()[::PAGE] for s in run.crash_states(model="kill")]
    assert sorted(found) == sorted([b"c\0", *(bytes([n, 46]) for n in range(100))])


def test_a_page_may_reach_the_disk_before_the_log_that_should_come_first(folder, file):
    with record(folder) as run, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = ord("a")
        (folder / "undo").write_text("0")
        sync(folder / "undo"), sync(folder)
        mapped.flush()
    paths = (state.path for state in run.crash_states())
    assert any((p / "f").read_bytes()[:1] == b"a" and not (p / "undo").exists() for p in paths)


def test_mprotect_makes_a_mapping_writable(folder, file):
    libc.mmap.restype = ctypes.c_void_p
    size, start = ctypes.c_size_t(2 * PAGE), ctypes.c_long(0)
    with record(folder) as run:
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start)
        checked(libc.mprotect(ctypes.c_void_p(address), size, mmap.PROT_READ | mmap.PROT_WRITE))
        ctypes.memmove(address, b"a", 1)
        checked(libc.msync(ctypes.c_void_p(address), size, 4))
        run.mark(1)
        checked(libc.munmap(ctypes.c_void_p(address), size))
    assert firsts(run, marks=(1,)) == {b"a."}


def test_the_same_bytes_are_written_again_after_a_truncation(folder, file):
    with record(folder) as run:
        for number in range(2):
            file.truncate(0), file.truncate(PAGE)
            with mmap.mmap(file.fileno(), 0) as mapped:
                mapped[0] = ord("a")
                mapped.flush()
            run.mark(number)
    assert firsts(run, marks=(0, 1)) == {b"a"}


@pytest.mark.parametrize(("offset", "is_safe"), [(10, True), (PAGE, False)])
def test_a_synced_page_may_lie_past_the_size_if_a_write_skipped_it(folder, offset, is_safe):
    (folder / "f").write_bytes(b"." * 10)
    with record(folder) as run, open(folder / "f", "r+b", 0) as file:
        os.pwrite(file.fileno(), b"." * 2 * PAGE, offset)
        with mmap.mmap(file.fileno(), 0) as mapped:
            mapped[100] = ord("a")
            mapped.flush(0, PAGE)
        run.mark(1)
    states = (state for state in run.crash_states(model="ext4") if state.marks)
    assert all((state.path / "f").read_bytes()[100:101] == b"a" for state in states) == is_safe


def test_a_file_is_copied_before_it_is_mapped(folder, file):
    with record(folder) as run:
        shutil.copyfile(folder / "f", folder / "g")
        os.unlink(folder / "g")
        with mmap.mmap(file.fileno(), 0) as mapped:
            mapped[0] = ord("a")
    found = contents(run, "g") - {None}
    assert b"." * 2 * PAGE in found and not any(b"a" in data for data in found)


def test_a_file_is_mapped_outside_by_a_child_and_moved_in(folder, tmp_path):
    script = "import mmap; f = open('f', 'w+b'); f.truncate(5); m = mmap.mmap(f.fileno(), 0)"
    with record(folder) as run:
        subprocess.run(
            [sys.executable, "-c", f"{script}; m[:] = b'whole'; m.flush()"], cwd=tmp_path
        )
        os.rename(tmp_path / "f", folder / "f")
    assert contents(run, "f") == {None, b"whole"}


@pytest.mark.parametrize("flushes", [True, False])
def test_numpys_memmap(folder, flushes):
    numpy = pytest.importorskip("numpy")
    with record(folder) as run:
        array = numpy.memmap(folder / "new", "int64", "w+", shape=1500)
        array[:] = 7
        if flushes:
            array.flush()
        del array
        os.rename(folder / "new", folder / "f")

    def check(state):
        return (
            not (state.path / "f").exists()
            or numpy.fromfile(state.path / "f", "int64").sum() == 10500
        )

    if flushes:
        run.check(check, limit=300)
    else:
        with pytest.raises(AssertionError, match="was never synced"):
            run.check(check, limit=300)
