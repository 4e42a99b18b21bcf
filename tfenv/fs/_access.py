"""Who may use a file on the real disk: its owner, its access list and its other attributes."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from tfenv.errors import from_os_error
from tfenv.fs._descriptors import Descriptor

_ACCESS_LIST = "system.posix_acl_access"
# The kernel works these out from the content, so they belong to the old bytes.
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")


def inherit(new: str, old: str, permissions: int | None = None) -> None:
    """Give `new` the access of `old`, whose place it will take, or else these `permissions`."""
    try:
        found = os.stat(old)
        with Descriptor(new, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fd, -1, found.st_gid)
                os.fchown(file.fd, found.st_uid, -1)
            if hasattr(os, "listxattr"):
                _copy_extended_attributes(old, file.fd)
            with contextlib.suppress(OSError):  # FAT and SMB have no bits.
                os.fchmod(
                    file.fd, stat.S_IMODE(found.st_mode) if permissions is None else permissions
                )
    except OSError as error:
        raise from_os_error(error, old) from error


def _copy_extended_attributes(old: str, new: int) -> None:
    try:
        names = os.listxattr(old)
    except OSError as error:
        if error.errno in (errno.ENOTSUP, errno.ENOSYS, errno.EINVAL):
            return
        raise
    if _ACCESS_LIST not in names:
        with contextlib.suppress(OSError):  # The directory may have given the new file a list.
            os.removexattr(new, _ACCESS_LIST)
    # An access list may take away the right to set the others, so it goes last.
    for name in sorted(set(names).difference(_OF_THE_CONTENT), key=_ACCESS_LIST.__eq__):
        try:
            os.setxattr(new, name, os.getxattr(old, name))
        except OSError as error:
            # The system's own labels are not the user's to copy, and the new file has its own.
            is_label = name.startswith(("security.", "trusted."))
            if not is_label and error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise
