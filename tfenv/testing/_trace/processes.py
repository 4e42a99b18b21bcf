"""Reads from /proc what the traced processes held as the recording began."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import stat
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfenv.testing._trace import limits
from tfenv.testing._trace.names import Contradiction, Names, Node
from tfenv.testing._trace.scan import Reader, identity, is_within
from tfenv.testing._trace.tasks import Handle, Launch, Opening, Surroundings, Task, command_of

_WRITABLE_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)


class OpenFile(NamedTuple):
    """`sharing` is equal for the descriptors of one open file description."""

    link: str
    path: str
    status: os.stat_result
    position: int
    flags: int
    sharing: object


class Process(NamedTuple):
    threads: list[int]
    main_task: int
    command: str
    directory: str
    umask: int
    mapped: list[str]
    files: dict[int, OpenFile]


def read_processes(pids: Iterable[int]) -> dict[int, Process]:
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # It has ended, or it is another user's.
            found[pid] = _read_process(pid)
    _separate_openings(found)
    return found


def is_running(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}/cwd")  # A zombie has no current directory.


def tasks_of(processes: Iterable[Process], names: Names) -> dict[int, Task]:
    tasks: dict[int, Task] = {}
    openings: dict[object, Opening] = {}
    for process in processes:
        surroundings = Surroundings(_node_at(process.directory, names), process.umask)
        handles = {}
        for number, file in process.files.items():
            if file.sharing not in openings:
                openings[file.sharing] = Opening(_node_of(file, names), file.flags, file.position)
            handles[number] = Handle(openings[file.sharing], bool(file.flags & os.O_CLOEXEC))
        for path in process.mapped:
            _node_at(path, names).is_mapped = True
        for thread in process.threads:
            tasks[thread] = Task(Launch(process.command, process.main_task), surroundings, handles)
    return tasks


def _node_at(path: str, names: Names) -> Node:
    try:
        return names.at_real_path(path)
    except Contradiction:  # It has been deleted.
        return Node()


def _node_of(file: OpenFile, names: Names) -> Node:
    status = file.status
    if not (node := names.by_identity.get(identity(status))):
        node = _node_at(file.path, names) if status.st_nlink else Node()
        node.kind, node.permissions = stat.S_IFMT(status.st_mode), stat.S_IMODE(status.st_mode)
        node.data = None if status.st_size else b""
        # No scan finds a file that has no name, but it may yet be given one, or be copied.
        if not status.st_nlink and is_within(file.path, names.folder.path()):
            names.by_identity[identity(status)] = node
            node.last_slot = names.folder, "(unnamed)"
            if status.st_size <= limits.MOST_BYTES:
                node.data = Reader().read(file.link, status)
    return node


def _read_process(pid: int) -> Process:
    home = Path(f"/proc/{pid}")
    files = {}
    for number in map(int, os.listdir(home / "fd")):
        with contextlib.suppress(OSError):
            status = os.stat(link := f"{home}/fd/{number}")
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                position, flags = _position_and_flags(pid, number)
                sharing = identity(status), position, flags & ~os.O_CLOEXEC
                files[number] = OpenFile(link, os.readlink(link), status, position, flags, sharing)
    directory = os.readlink(home / "cwd")
    return Process(
        threads=[*map(int, os.listdir(home / "task"))],
        main_task=threading.get_native_id() if pid == os.getpid() else pid,
        command=command_of(os.fsdecode((home / "cmdline").read_bytes()).split("\0")[:-1]),
        directory=directory,
        umask=int(re.findall(rb"Umask:\s*(\d+)|$", (home / "status").read_bytes())[0] or b"0", 8),
        mapped=[*map(os.fsdecode, _WRITABLE_SHARED_MAPPING.findall((home / "maps").read_bytes()))],
        files=files,
    )


def _position_and_flags(pid: int, number: int) -> tuple[int, int]:
    with open(f"/proc/{pid}/fdinfo/{number}", "rb", buffering=0) as info:
        _, position, _, flags, *_ = info.read(100).split()
    return int(position), int(flags, 8)


def _separate_openings(processes: dict[int, Process]) -> None:
    """Tell a `dup` from a second `open` of the same file, with the same position and flags.

    A flag that means nothing to a file is flipped, to see through which descriptors that shows.
    Only this process's can be flipped, so what is alike among its children counts as shared.
    """
    alike = collections.defaultdict(list)
    for pid, process in processes.items():
        for number, file in process.files.items():
            if stat.S_ISREG(file.status.st_mode):
                alike[file.sharing].append((pid, number))
    for group in alike.values():
        while len(group) > 1 and (own := [number for pid, number in group if pid == os.getpid()]):
            shared = [(os.getpid(), own[0])]
            with contextlib.suppress(OSError):
                was_blocking = os.get_blocking(own[0])
                os.set_blocking(own[0], not was_blocking)
                try:
                    flags = {each: _position_and_flags(*each)[1] for each in group}
                finally:
                    os.set_blocking(own[0], was_blocking)
                shared += [e for e in group if bool(flags[e] & os.O_NONBLOCK) == was_blocking]
            for pid, number in shared:
                files = processes[pid].files
                files[number] = files[number]._replace(sharing=own[0])
            group[:] = [each for each in group if each not in shared]
