"""Calls that open files, and that make, move and remove names."""

from __future__ import annotations

import contextlib
import os
import re
import stat

from tfenv.errors import UnimplementedError
from tfenv.testing._trace.events import Named, Removed, Renamed, Resized
from tfenv.testing._trace.file_calls import edited
from tfenv.testing._trace.log import Call, Descriptor
from tfenv.testing._trace.machine import Machine, handles
from tfenv.testing._trace.names import Contradiction, Node, Slot, path_of
from tfenv.testing._trace.tasks import Handle, Opening

_FLAGS = ("O_WRONLY", "O_RDWR", "O_APPEND", "O_DSYNC", "O_SYNC")


@handles(
    "openat",
    "openat2",
    open="AT_FDCWD, {all}",
    creat="AT_FDCWD, {0}, O_WRONLY|O_CREAT|O_TRUNC, {1}",
)
def _open(machine: Machine, call: Call, arguments: list[str]) -> None:
    number, target, is_deleted = Descriptor.parse(f"{call.result}{call.remark}")
    flags = set(re.findall(r"O_[A-Z]+", arguments[2]))
    handles = machine.tasks[call.task].handles
    if number is None or not target.startswith("/"):
        handles.pop(number or 0, None)
        return
    if "O_TMPFILE" in flags:
        node = _new_node(machine, call, stat.S_IFREG | _mode(arguments[3]))
        node.last_slot = machine.found(call, arguments[0]), "(unnamed)"
    elif not is_deleted:
        node = _opened(machine, call, machine.names.slot_of_real_path(target), flags, arguments)
    else:
        node = Node()
        with contextlib.suppress(Contradiction):  # Another thread has deleted it just now.
            slot = machine.slot(call, arguments[0], 0, follows=not flags & {"O_CREAT", "O_EXCL"})
            node = _opened(machine, call, slot, flags, arguments)
    if "O_TRUNC" in flags:
        machine.add(call, Resized(edited(node, is_emptied=True), node.path(), 0))
    opening = Opening(node, sum({getattr(os, name) for name in _FLAGS if name in flags}))
    handles[number] = Handle(opening, "O_CLOEXEC" in flags)
    if opening.is_writable:
        machine.writers[node].append(opening)


def _opened(
    machine: Machine, call: Call, slot: Slot, flags: set[str], arguments: list[str]
) -> Node:
    directory, name = slot
    is_known = directory.is_listed or name in directory.entries
    if "O_CREAT" in flags and name != ".":
        if "O_EXCL" in flags or (is_known and not directory.entries.get(name)):
            node = _make(machine, call, slot, stat.S_IFREG | _mode(arguments[3]))
            if "O_EXCL" not in flags and not directory.is_listed:
                node.data, node.may_be_new = None, True
            return node
        if not is_known:
            directory.doubtful_name = name
            machine.names.find(slot).may_be_new = True
    return machine.names.find(slot)


@handles("mkdirat", mkdir="AT_FDCWD, {all}")
def _make_directory(machine: Machine, call: Call, arguments: list[str]) -> None:
    _make(machine, call, machine.slot(call, arguments[0], 0), stat.S_IFDIR | _mode(arguments[2]))


@handles("mknodat", mknod="AT_FDCWD, {all}")
def _make_special(machine: Machine, call: Call, arguments: list[str]) -> None:
    kind = getattr(stat, re.findall(r"S_IF[A-Z]+|$", arguments[2])[0] or "S_IFREG")
    _make(machine, call, machine.slot(call, arguments[0], 0), kind | _mode(arguments[2]))


@handles("bind")
def _bind(machine: Machine, call: Call, arguments: list[str]) -> None:
    if 'sun_path=""' in call.arguments:
        _make(machine, call, machine.slot(call, "AT_FDCWD", 0), stat.S_IFSOCK | 0o777)


@handles("symlinkat", symlink="{0}, AT_FDCWD, {1}")
def _make_symbolic_link(machine: Machine, call: Call, arguments: list[str]) -> None:
    node = _make(machine, call, machine.slot(call, arguments[1], 1), stat.S_IFLNK)
    node.data, node.permissions = call.texts[0].read(), 0o777


@handles("linkat", link="AT_FDCWD, {0}, AT_FDCWD, {1}, 0")
def _link(machine: Machine, call: Call, arguments: list[str]) -> None:
    source = machine.slot(call, arguments[0], 0, follows="AT_SYMLINK_FOLLOW" in arguments[4])
    node, target = machine.names.find(source), machine.slot(call, arguments[2], 1)
    machine.names.check_is_free(target)
    if node.kind == stat.S_IFDIR or target[0].is_within(node):
        raise Contradiction(source)
    machine.names.link(target, node)
    machine.add(call, Named(node, target, path_of(target), is_new=False))


@handles("unlinkat", unlink="AT_FDCWD, {0}, 0", rmdir="AT_FDCWD, {0}, AT_REMOVEDIR")
def _remove(machine: Machine, call: Call, arguments: list[str]) -> None:
    node = _leaving(machine, slot := machine.slot(call, arguments[0], 0))
    if "AT_REMOVEDIR" in arguments[2]:
        _check_is_empty(node)
        node.kind = stat.S_IFDIR
    machine.names.unlink(slot)
    machine.add(call, Removed(slot, path_of(slot)))


@handles("renameat2", renameat="{all}, 0", rename="AT_FDCWD, {0}, AT_FDCWD, {1}, 0")
def _rename(machine: Machine, call: Call, arguments: list[str]) -> None:
    source, target = machine.slot(call, arguments[0], 0), machine.slot(call, arguments[2], 1)
    node, (directory, name) = _leaving(machine, source), target
    swapped = _leaving(machine, target) if "RENAME_EXCHANGE" in arguments[4] else None
    if (replaced := directory.entries.get(name)) is node:
        return  # Two names of one file both stay.
    if directory.is_within(node) or (swapped and source[0].is_within(swapped)):
        raise Contradiction(target)
    if "RENAME_NOREPLACE" in arguments[4]:
        machine.names.check_is_free(target)
    elif replaced and not swapped:
        _check_is_empty(_leaving(machine, target))
    elif not directory.is_listed and name not in directory.entries:
        directory.doubtful_name = name
    machine.add(call, Renamed(node, source, target, path_of(source), path_of(target), swapped))
    machine.names.unlink(source)
    machine.names.link(target, node)
    if swapped:
        machine.names.link(source, swapped)


def _leaving(machine: Machine, slot: Slot) -> Node:
    if slot[1] == ".":
        raise Contradiction(slot)
    if machine.names.folder.is_within(node := machine.names.find(slot)):
        raise UnimplementedError(
            "The recorded folder was itself moved or removed. Record the folder above",
            filename=path_of(slot),
        )
    return node


def _check_is_empty(directory: Node) -> None:
    for name, node in directory.entries.items():
        if node and directory.is_listed:
            raise Contradiction((directory, name))


def _make(machine: Machine, call: Call, slot: Slot, mode: int) -> Node:
    machine.names.check_is_free(slot)
    machine.names.link(slot, node := _new_node(machine, call, mode))
    machine.add(call, Named(node, slot, path_of(slot), is_new=True))
    return node


def _new_node(machine: Machine, call: Call, mode: int) -> Node:
    permissions = stat.S_IMODE(mode) & ~machine.tasks[call.task].surroundings.umask
    return Node(stat.S_IFMT(mode), b"", permissions, call.time, is_listed=stat.S_ISDIR(mode))


def _mode(argument: str) -> int:
    return stat.S_IMODE(int(re.findall(r"\b0[0-7]*\b", argument)[-1], 8))
