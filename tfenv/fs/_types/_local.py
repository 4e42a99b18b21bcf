"""The type and description of this machine's filesystems."""

import os
import sys
from typing import Any

from tfenv._interrupts import import_whole
from tfenv.errors import InvalidArgumentError, from_os_error
from tfenv.fs._descriptors import Descriptor
from tfenv.fs._types import _mount_table, _statfs
from tfenv.fs._types._info import FsInfo
from tfenv.fs._types._magic import UNKNOWN, fs_type_from_magic
from tfenv.fs._types._mount_table import MountEntry
from tfenv.fs._types._traits import magics_of_type, traits, type_of_mount

IS_LINUX = sys.platform == "linux"

# The magic number of each of these names stands for more than one type.
_AMBIGUOUS = ("ext4", "fuse", UNKNOWN)

# A mount keeps its type for life, and its unique id is never reused, so this is never stale.
_type_of_mount_id: dict[int, str] = {}
_MOST_REMEMBERED = 4096


def local_fs_type(path: str) -> str:
    """Return the type of the filesystem that holds a local path, following links."""
    if not IS_LINUX:
        return local_fs_info(path).type
    encoded = _encode(path)
    try:
        name = fs_type_from_magic(_statfs.read_magic(encoded))
        return (_type_in_mount_table(encoded) or name) if name in _AMBIGUOUS else name
    except OSError as error:
        raise from_os_error(error, path) from error


def local_fs_info(path: str) -> FsInfo:
    """Describe the filesystem that holds a local path, following links."""
    encoded = _encode(path)
    try:
        return _linux_info(encoded) if IS_LINUX else _portable_info(encoded)
    except OSError as error:
        raise from_os_error(error, path) from error


def local_mounts() -> list[FsInfo]:
    """Describe every mount from the mount table alone, so with no sizes."""
    try:
        mounts = _mount_table.kernel_mounts() if IS_LINUX else _mount_table.portable_mounts()
    except OSError as error:
        raise from_os_error(error, error.filename) from error
    described = []
    for mount in mounts:
        name = type_of_mount(mount.type, mount.source)
        magics = magics_of_type(name) if IS_LINUX else ()
        described.append(_describe(name, mount, magic=magics[0] if len(magics) == 1 else None))
    return described


def _encode(path: str) -> bytes:
    try:
        encoded = os.fsencode(path)
    except UnicodeError as error:
        raise InvalidArgumentError("the path cannot be encoded", filename=path) from error
    if b"\0" in encoded:  # The C library would stop at the NUL, and answer for another path.
        raise InvalidArgumentError("a path cannot hold a NUL character", filename=path)
    return encoded


def _type_in_mount_table(path: bytes) -> str | None:
    with Descriptor(path, os.O_PATH) as opened:
        mount_id = _statfs.unique_mount_id(opened.fd)
        if mount_id is not None and (name := _type_of_mount_id.get(mount_id)):
            return name
        mount = _mount_table.mount_of_descriptor(opened.fd, path)
    if mount is None:
        return None
    name = type_of_mount(mount.type, mount.source)
    if mount_id is not None:
        if len(_type_of_mount_id) >= _MOST_REMEMBERED:
            _type_of_mount_id.clear()
        _type_of_mount_id[mount_id] = name
    return name


def _linux_info(path: bytes) -> FsInfo:
    # `statfs` comes first because it sets off an automount, which opening with O_PATH does not.
    magic = _statfs.read_magic(path)
    with Descriptor(path, os.O_PATH) as opened:
        usage = os.fstatvfs(opened.fd)
        mount = _mount_table.mount_of_descriptor(opened.fd, path)
    name = fs_type_from_magic(magic)
    return _describe(
        type_of_mount(mount.type, mount.source) if mount and name in _AMBIGUOUS else name,
        mount,
        magic=magic,
        is_read_only=bool(usage.f_flag & os.ST_RDONLY),
        total_bytes=usage.f_blocks * usage.f_frsize,
        free_bytes=usage.f_bavail * usage.f_frsize,
    )


def _portable_info(path: bytes) -> FsInfo:
    import_whole("psutil")
    import psutil

    usage = psutil.disk_usage(os.fsdecode(path))
    mount = _mount_table.deepest_mount(_mount_table.portable_mounts(), path)
    name = type_of_mount(mount.type, mount.source) if mount else UNKNOWN
    return _describe(name, mount, total_bytes=usage.total, free_bytes=usage.free)


def _describe(name: str, mount: MountEntry | None, **measured: Any) -> FsInfo:
    if mount is None:
        return FsInfo(type=name, **traits(name, ()), **measured)
    # A shared folder may pass on the magic number of its host's disk.
    by_table = traits(type_of_mount(mount.type, mount.source), mount.options)
    implied = by_table if by_table["is_network"] else traits(name, mount.options)
    return FsInfo(
        type=name,
        mount_point=mount.point,
        mount_type=mount.type,
        source=mount.source,
        options=mount.options,
        **implied | {"is_read_only": "ro" in mount.options} | measured,
    )
