"""`FsInfo`: the description of one filesystem."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(frozen=True, kw_only=True)
class FsInfo:
    """What is known of a filesystem. None means unknown, and a False capability means unpromised.

    A mount's four capabilities come from its type and options, and nothing is probed. Options
    such as `nolock`, `nobrl` and `localflock` take away `has_locks`, and `nobarrier`,
    `nostrictsync` and overlayfs's `volatile` take away `durable_sync`. Only the top layer is seen,
    so ext4 on an iSCSI disk, or an overlay on NFS, counts as local.

    A path with no entry in the mount table, as on a detached mount, has no `mount_point`,
    `mount_type`, `source` or `options`.

    Attributes:
        type: The name that `fs_type` gives, such as `ext4`, `nfs`, `fuse.sshfs` or `s3`.
        magic: The unsigned number from `statfs(2)`, on Linux.
        mount_point: Where it is mounted.
        mount_type: The mount table's own word for it, such as `nfs4`, `overlay` or a plain `fuse`.
        source: The device or server, less any password in a URL.
        options: The options of the mount, then those of the filesystem.
        is_network: Whether the data is on, or shared with, another machine, as with a mounted
            bucket or a virtual machine's shared folder.
        is_read_only: Whether every write is refused.
        total_bytes: Its size.
        free_bytes: The room left for a user without privileges.
        atomic_rename: A rename replaces its target in one step.
        durable_sync: Bytes that have been synced survive a power cut.
        exclusive_create: Of several who create one name exclusively, only one succeeds.
        has_locks: A file lock excludes everyone who can reach the file.
    """

    __module__ = "tfenv.fs"

    type: str
    magic: int | None = None
    mount_point: str | None = None
    mount_type: str | None = None
    source: str | None = None
    options: tuple[str, ...] = ()
    is_network: bool | None = None
    is_read_only: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None
    atomic_rename: bool = False
    durable_sync: bool = False
    exclusive_create: bool = False
    has_locks: bool = False
