"""Calls that change a file's bytes, position, permissions or time, and calls that sync."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct

from tfenv.errors import UnimplementedError
from tfenv.testing._trace.events import (
    Copied,
    PermissionsSet,
    Printed,
    Resized,
    Sought,
    Synced,
    TimeSet,
    Wrote,
    Zeroed,
)
from tfenv.testing._trace.log import Call, Descriptor, Text
from tfenv.testing._trace.machine import Machine, handles
from tfenv.testing._trace.names import Node
from tfenv.testing._trace.task_calls import set_closes_on_exec

SYNC_ERRORS = (" EIO ", " ENOSPC ", " EDQUOT ")  # After these, Linux gives up on the writes.
_ACL_OWNER, _ACL_GROUP, _ACL_MASK, _ACL_OTHERS = 0x01, 0x04, 0x10, 0x20


def edited(node: Node, *, is_emptied: bool = False) -> Node:
    """Note an edit. What an outside file held before it was emptied matters to no one."""
    if is_emptied and node.data is None and not node.is_edited:
        node.data, node.may_be_new = b"", False
    node.is_edited = True
    return node


@handles("write", "writev")
def _write(machine: Machine, call: Call, arguments: list[str]) -> None:
    _add_write(machine, call, arguments[0], None, call.result, call.texts)


@handles("pwrite64", "pwritev")
def _write_at(machine: Machine, call: Call, arguments: list[str]) -> None:
    _add_write(machine, call, arguments[0], int(arguments[-1]), call.result, call.texts)


@handles("pwritev2")
def _write_with_flags(machine: Machine, call: Call, arguments: list[str]) -> None:
    offset = None if arguments[-2] == "-1" else int(arguments[-2])
    _add_write(machine, call, arguments[0], offset, call.result, call.texts, arguments[-1])


@handles("copy_file_range", "splice", sendfile="{1}, {2}, {0}, NULL")
def _copy(machine: Machine, call: Call, arguments: list[str]) -> None:
    source = Copied.of(machine.opening(call, arguments[0]), _offset(arguments[1]))
    _add_write(machine, call, arguments[2], _offset(arguments[3]), call.result, source)
    if source.opening and source.offset is None:
        machine.add(call, Sought(source.opening, call.result or 0, is_relative=True))


@handles("ioctl")
def _control_device(machine: Machine, call: Call, arguments: list[str]) -> None:
    if arguments[1] in ("FIOCLEX", "FIONCLEX"):
        set_closes_on_exec(machine, call, arguments[0], arguments[1] == "FIOCLEX")
    elif "FICLONE" in arguments[1]:
        fields = dict(re.findall(r"(\w+)=(\d+)", call.arguments))
        number = Descriptor.parse(fields.get("src_fd", arguments[2])).number or 0
        handle = machine.tasks[call.task].handles.get(number)
        source = Copied.of(handle.opening if handle else None, int(fields.get("src_offset", 0)))
        offset, count = int(fields.get("dest_offset", 0)), int(fields.get("src_length", 0))
        _add_write(machine, call, arguments[0], offset, count or None, source)


def _add_write(
    machine: Machine,
    call: Call,
    descriptor: str,
    offset: int | None,
    count: int | None,
    source: list[Text] | Copied,
    options: str = "",
) -> None:
    if count == 0 or not (opening := machine.opening(call, descriptor)):
        return
    node = opening.node
    if machine.terminal and Descriptor.parse(descriptor).target == machine.terminal:
        machine.add(call, Printed(count or 0))
    elif node.kind not in (0, stat.S_IFREG):
        return
    elif opening.flags is None and node.is_within(machine.names.folder):
        raise UnimplementedError(
            "A file was written through a descriptor that came from another process, and its"
            " position is not known. Open the file in the process that writes it",
            filename=node.path(),
        )
    else:
        flags = (opening.flags or 0) & ~(os.O_APPEND * ("RWF_NOAPPEND" in options))
        flags |= os.O_APPEND * ("RWF_APPEND" in options) | os.O_DSYNC * ("SYNC" in options)
        others = tuple(each.began for each in call.overlapping)
        machine.add(call, Wrote(opening, edited(node).path(), offset, count, source, flags, others))


@handles("read", "readv", "preadv2")
def _read(machine: Machine, call: Call, arguments: list[str]) -> None:
    handle = machine.tasks[call.task].handles.get(int(arguments[0], 16))
    has_offset = call.name == "preadv2" and arguments[3] != "0xffffffffffffffff"
    if handle and call.result and not has_offset:
        machine.add(call, Sought(handle.opening, call.result, is_relative=True))


@handles("lseek")
def _seek(machine: Machine, call: Call, arguments: list[str]) -> None:
    if arguments[1:] != ["0", "SEEK_CUR"] and (opening := machine.opening(call, arguments[0])):
        machine.add(call, Sought(opening, call.result or 0, is_relative=False))


@handles("ftruncate", truncate="AT_FDCWD, {1}")
def _truncate(machine: Machine, call: Call, arguments: list[str]) -> None:
    node, length = machine.found(call, arguments[0]), int(arguments[1])
    machine.add(call, Resized(edited(node, is_emptied=not length), node.path(), length))


@handles("fallocate")
def _allocate(machine: Machine, call: Call, arguments: list[str]) -> None:
    node, mode = edited(machine.node(call, arguments[0])), arguments[1]
    offset, count = map(int, arguments[2:])
    if ("COLLAPSE" in mode or "INSERT" in mode) and node.is_within(machine.names.folder):
        raise UnimplementedError(f"A recording cannot follow {mode}", filename=node.path())
    if "PUNCH_HOLE" in mode or "ZERO" in mode:
        machine.add(call, Zeroed(node, node.path(), offset, count))
    if "KEEP_SIZE" not in mode:
        machine.add(call, Resized(node, node.path(), offset + count, only_grows=True))


@handles("fchmodat2", fchmodat="{all}, 0", chmod="AT_FDCWD, {all}, 0", fchmod="{0}, , {1}, 0")
def _change_mode(machine: Machine, call: Call, arguments: list[str]) -> None:
    node = machine.found(call, arguments[0], arguments[3])
    _set_permissions(machine, call, node, stat.S_IMODE(int(arguments[2], 8)))


@handles("fsetxattr", "setxattr", "lsetxattr")
def _set_attribute(machine: Machine, call: Call, arguments: list[str]) -> None:
    """`cp -p` sets permissions as an access list."""
    if len(call.texts) < 2 or call.texts[-2].read() != b"system.posix_acl_access":
        return
    bits = {tag: each for tag, each, _ in struct.iter_unpack("<HHI", call.texts[-1].read()[4:])}
    if bits:
        by_path = call.name != "fsetxattr"
        node = machine.found(call, "AT_FDCWD") if by_path else machine.node(call, arguments[0])
        group = bits.get(_ACL_MASK, bits[_ACL_GROUP])
        _set_permissions(
            machine, call, node, bits[_ACL_OWNER] << 6 | group << 3 | bits[_ACL_OTHERS]
        )


def _set_permissions(machine: Machine, call: Call, node: Node, permissions: int) -> None:
    if node.permissions is None:
        node.permissions = permissions
    node.has_new_permissions = True
    machine.add(call, PermissionsSet(node, node.path(), permissions))


@handles("utimensat")
def _set_times(machine: Machine, call: Call, arguments: list[str]) -> None:
    times = re.findall(r"UTIME_\w+|tv_sec=(-?\d+), tv_nsec=(\d+)", call.arguments)
    if not arguments[-2].startswith("UTIME_OMIT"):
        seconds, nanos = times[1] if times else ("", "")
        node = machine.found(call, arguments[0], arguments[-1])
        mtime = int(seconds) * 10**9 + int(nanos) if seconds else call.time
        machine.add(call, TimeSet(node, node.path(), mtime))


@handles("fsync", "fdatasync")
def _sync(machine: Machine, call: Call, arguments: list[str]) -> None:
    node = machine.node(call, arguments[0])
    machine.add(call, Synced(node, node.path(), call.name == "fdatasync", call.result == 0))


@handles("sync", "syncfs")
def _sync_disk(machine: Machine, call: Call, arguments: list[str]) -> None:
    folder = machine.names.folder
    node = folder if call.name == "sync" else machine.node(call, arguments[0])
    if node.is_within(folder) or _device(node) == _device(folder):
        machine.add(call, Synced(None))


def _device(node: Node) -> int | None:
    """Return the device of a node or, if that is gone, of the nearest directory above it."""
    for each in node, *(directory for directory, _ in node.lineage()):
        with contextlib.suppress(OSError):
            return os.stat(each.path()).st_dev
    return None


@handles("io_submit", "io_uring_enter")
def _submit(machine: Machine, call: Call, arguments: list[str]) -> None:
    for opening, _ in machine.tasks[call.task].handles.values():
        if opening.is_writable and opening.node.is_within(machine.names.folder):
            machine.uses_invisible_io.add(opening.node.path())


def _offset(argument: str) -> int | None:
    """Read `NULL`, or the 5 of `[5]`, `[5] => [9]` or `[5 => 9]`."""
    return None if argument == "NULL" else int(re.findall(r"\d+", argument)[0])
