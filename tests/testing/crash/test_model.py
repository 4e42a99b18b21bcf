"""Drives the crash model from journals written out here, with no fake disk."""

import subprocess
import sys

import pytest

from tests.support.namespace import ROOT
from tfenv.testing._crash.inodes import Device, DirectoryInode, FileInode
from tfenv.testing._crash.model import CrashModel
from tfenv.testing._crash.sampling import StateSampler
from tfenv.testing._crash.snapshots import DirectorySnapshot, FileSnapshot
from tfenv.testing._source import Site


class Program:
    """A producer whose folder, `/data`, starts with one file. Line n runs at time 100 n."""

    def __init__(self, fs_type="ext4"):
        self.line = 0
        self.root = DirectoryInode(Device(fs_type), None, "/data", 0)
        self.model = CrashModel([self.root], lambda: 100 * self.line)
        self.model.existed((self.root, "config"), FileInode(self.root.device, b"old", 7, 0o600))
        self.journal = self.model.start_journal(lambda: Site("/nowhere/save.py", self.line))

    def at(self, line):
        self.line = line
        return self.model

    def save(self, *, sync_file=True, sync_directory=True):
        temp, config = (self.root, "temp"), (self.root, "config")
        file = FileInode(self.root.device, b"", 100, 0o644)
        self.at(1).created(temp, file, "/data/temp")
        self.at(2).wrote(file, 0, b"new", "/data/temp")
        if sync_file:
            self.at(3).synced_file(file, "/data/temp")
        self.at(4).renamed(temp, config, "/data/temp", "/data/config")
        if sync_directory:
            self.at(5).synced_directory(self.root, "/data")
        self.at(6).marked("saved")
        return self

    def states(self):
        self.model.end_journal()
        sampler = StateSampler(self.journal, 1000, "seed")
        states = [*sampler.states()]
        assert sampler.is_exhaustive
        return states


def files(snapshot):
    return {name: entry.data for name, entry in snapshot["/data"].entries.items()}


def first_broken(states):
    return next(s for s in states if s.marks and files(s.snapshot)["config"] != b"new")


def test_an_atomic_save_is_safe():
    found = {(state.marks, files(state.snapshot)["config"]) for state in Program().save().states()}
    assert found == {((), b"old"), ((), b"new"), (("saved",), b"new")}


def test_a_state_is_plain_data():
    states = Program().save().states()
    assert states[0].snapshot["/data"].entries == {"config": FileSnapshot(b"old", 7, 0o600)}
    (last,) = (state for state in states if state.marks)
    saved = DirectorySnapshot({"config": FileSnapshot(b"new", 200, 0o644)}, mtime=400, mount=0)
    assert (last.snapshot, last.time) == ({"/data": saved}, 600)


def test_a_missing_sync_of_the_directory_is_caught_and_named():
    state = first_broken(Program().save(sync_directory=False).states())
    assert files(state.snapshot) == {"config": b"old", "temp": b"new"}
    assert state.report.in_full().splitlines() == [
        "Power cut after mark('saved')",
        "  /nowhere/save.py:6",
        "Marks passed: 'saved'",
        "Because the directory '/data' was never synced:",
        "  lost the rename of '/data/temp' to '/data/config'",
        "    /nowhere/save.py:4",
        "ext4, XFS and Btrfs can leave this state.",
    ]


def test_a_missing_sync_of_the_file_is_caught_and_named():
    state = first_broken(Program().save(sync_file=False).states())
    assert files(state.snapshot) == {"config": b""}
    assert state.report.in_brief() == (
        "power cut after mark('saved') (save.py:6); the file '/data/temp' was never synced: "
        "lost the 3-byte write at offset 0 of '/data/temp' (save.py:2)"
    )


@pytest.mark.parametrize("fs_type, can_vanish", [("ext4", False), ("btrfs", True)])
def test_the_model_and_not_the_producer_knows_that_btrfs_tears_a_rename(fs_type, can_vanish):
    states = Program(fs_type).save(sync_file=False).states()
    assert any("config" not in files(state.snapshot) for state in states) == can_vanish


def test_the_model_and_not_the_producer_knows_that_a_move_needs_its_directory():
    program = Program()
    root, model = program.root, program.model
    folder = DirectoryInode(root.device, root, "new", 0)
    model.created((root, "new"), folder, "/data/new")
    model.renamed((root, "config"), (folder, "config"), "/data/config", "/data/new/config")
    model.synced_directory(folder, "/data/new")
    model.marked("moved")
    assert files(model.durable_snapshot()) == {"config": b"old"}
    tops = [state.snapshot["/data"].entries for state in program.states() if state.marks]
    found = [{name: [*getattr(top[name], "entries", ())] for name in top} for top in tops]
    assert found == [{"new": ["config"]}, {"config": []}]


def test_a_truncation_and_a_removal_may_each_be_lost():
    program = Program()
    program.model.truncated(program.root.entries["config"], "/data/config")
    program.model.removed((program.root, "config"), "/data/config")
    program.model.marked("gone")
    found = [files(state.snapshot).get("config") for state in program.states() if state.marks]
    assert found == [None, b"old", b""]


def test_an_object_is_durable_once_published_and_lines_and_times_are_optional():
    store = DirectoryInode(Device("s3"), None, "s3://", 0)
    model = CrashModel([store])
    journal = model.start_journal()
    model.published((store, "b/k"), FileInode(store.device, b"whole", 0, 0o644))
    model.marked("stored")
    model.end_journal()
    states = [*StateSampler(journal, 99, "seed").states()]
    found = [(state.marks, [*state.snapshot["s3://"].entries]) for state in states]
    assert found == [((), []), ((), ["b/k"]), (("stored",), ["b/k"])]
    assert states[1].report.in_brief() == "power cut after the upload of 's3://b/k'"


def test_importing_the_model_loads_nothing_of_the_fake():
    program = """
import importlib, pkgutil, sys
from tfenv.testing import _crash
for module in pkgutil.iter_modules(_crash.__path__, "tfenv.testing._crash."):
    importlib.import_module(module.name)
print(*(name for name in sys.modules if name.startswith("tfenv.testing.")))
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "tfenv.testing._crash.sampling" in loaded
    assert {name.split(".")[2] for name in loaded} == {"_crash", "_source"}
