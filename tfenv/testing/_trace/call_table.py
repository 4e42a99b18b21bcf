"""The system calls that can be made to fail: their numbers, and which arguments name files."""

from __future__ import annotations

from typing import Literal, NamedTuple

Effect = Literal[
    "looks", "changes", "takes space", "writes", "syncs", "opens", "closes", "is never failed"
]


class File(NamedTuple):
    """Indexes of arguments. With no descriptor, a path starts at the current directory."""

    descriptor: int | None = None
    path: int | None = None


class SystemCall(NamedTuple):
    """`name` is the one in reports, which a family of calls shares."""

    name: str
    effect: Effect
    files: tuple[File, ...]
    numbers: tuple[int | None, int | None]  # These are on x86-64, and on arm64 and its kin.
    flags: int | None = None  # An open has its flags in this argument.


_FD, _PATH, _AT = (File(0),), (File(path=0),), (File(0, 1),)
_TWO_PATHS, _TWO_ATS = (File(path=0), File(path=1)), (File(0, 1), File(2, 3))
_OLD = None  # arm64 has only the newer form of the call.


def _family(
    name: str, effect: Effect, files: tuple[File, ...], *numbers: tuple[int, int | None]
) -> list[SystemCall]:
    return [SystemCall(name, effect, files, each) for each in numbers]


OPENAT2 = SystemCall("open", "opens", _AT, (437, 437), 2)
WRITE, PWRITE = _family("write", "writes", _FD, (1, 64), (18, 68))
WRITEV, PWRITEV, PWRITEV2 = _family("write", "writes", _FD, (20, 66), (296, 70), (328, 287))
CALLS = [
    SystemCall("open", "opens", _PATH, (2, _OLD), 1),
    SystemCall("open", "opens", _AT, (257, 56), 2),
    OPENAT2,
    *_family("open", "takes space", _PATH, (85, _OLD)),
    *_family("close", "closes", _FD, (3, 57)),
    *_family("read", "looks", _FD, (0, 63), (17, 67), (19, 65), (295, 69), (327, 286)),
    WRITE,
    PWRITE,
    WRITEV,
    PWRITEV,
    PWRITEV2,
    *_family("copy", "writes", (File(1), File(0)), (40, 71)),
    *_family("copy", "writes", (File(0), File(2)), (275, 76), (326, 285)),
    *_family("fsync", "syncs", _FD, (74, 82)),
    *_family("fdatasync", "syncs", _FD, (75, 83)),
    *_family("syncfs", "syncs", _FD, (306, 267)),
    *_family("msync", "syncs", (), (26, 227)),
    *_family("sync_file_range", "takes space", _FD, (277, 84)),
    *_family("truncation", "changes", _PATH, (76, 45)),
    *_family("truncation", "changes", _FD, (77, 46)),
    *_family("fallocate", "takes space", _FD, (285, 47)),
    *_family("rename", "takes space", _TWO_PATHS, (82, _OLD)),
    *_family("rename", "takes space", _TWO_ATS, (264, 38), (316, 276)),
    *_family("link", "takes space", _TWO_PATHS, (86, _OLD)),
    *_family("link", "takes space", _TWO_ATS, (265, 37)),
    *_family("symlink", "takes space", (File(path=1),), (88, _OLD)),
    *_family("symlink", "takes space", (File(1, 2),), (266, 36)),
    *_family("mkdir", "takes space", _PATH, (83, _OLD)),
    *_family("mkdir", "takes space", _AT, (258, 34)),
    *_family("mknod", "takes space", _PATH, (133, _OLD)),
    *_family("mknod", "takes space", _AT, (259, 33)),
    *_family("setxattr", "takes space", _PATH, (188, 5), (189, 6)),
    *_family("setxattr", "takes space", _FD, (190, 7)),
    *_family("deletion", "changes", _PATH, (84, _OLD), (87, _OLD)),
    *_family("deletion", "changes", _AT, (263, 35)),
    *_family("chmod", "changes", _PATH, (90, _OLD)),
    *_family("chmod", "changes", _FD, (91, 52)),
    *_family("chmod", "changes", _AT, (268, 53), (452, 452)),
    *_family("chown", "changes", _PATH, (92, _OLD), (94, _OLD)),
    *_family("chown", "changes", _FD, (93, 55)),
    *_family("chown", "changes", _AT, (260, 54)),
    *_family("utime", "changes", _AT, (280, 88)),
    *_family("stat", "looks", _PATH, (4, _OLD), (6, _OLD), (21, _OLD)),
    *_family("stat", "looks", _FD, (5, 80)),
    *_family("stat", "looks", _AT, (262, 79), (269, 48), (332, 291), (439, 439)),
    *_family("readlink", "looks", _PATH, (89, _OLD)),
    *_family("readlink", "looks", _AT, (267, 78)),
    *_family("listing", "looks", _FD, (217, 61)),
    *_family("sync", "is never failed", (), (162, 81)),
    *_family("mmap", "is never failed", (File(4),), (9, 222)),
    *_family("sigaction", "is never failed", (), (13, 134)),
]


class Processor(NamedTuple):
    """`column` is the index in a call's `numbers`, and `audit` the kernel's code for the ABI."""

    column: int
    audit: int
    seccomp: int


PROCESSORS = {
    "x86_64": Processor(0, 0xC000003E, 317),
    "aarch64": Processor(1, 0xC00000B7, 277),
    "riscv64": Processor(1, 0xC00000F3, 277),
}
