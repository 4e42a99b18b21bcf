"""Seeded rows of real calls."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import random
import shutil
import threading
import warnings
from pathlib import Path

from tests.support.tracing import (
    RWF_APPEND,
    RWF_DSYNC,
    exchange,
    libc,
    link_descriptor,
    sync,
    transfer,
)

ODD_NAMES = ["a", "b", 'q"uo>te', "new\nline", ", ) = 3", "é (deleted)", os.fsdecode(b"\xff\\x41")]
DIRECTORIES = ["d", "e", "e/f"]
OPEN_FLAGS = [0, 0, os.O_APPEND, os.O_TRUNC, os.O_EXCL, os.O_DSYNC]


class RandomCalls:
    """Makes calls below `top`, many of which fail. No path or link leads above it."""

    def __init__(self, top, seed):
        self.top, self.chance, self.descriptors = Path(top), random.Random(seed), []

    def run(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for step in self.chance.choices([*steps, *[self.do_open, self.do_write] * 4], k=count):
            with contextlib.suppress(OSError, IndexError, shutil.Error):
                step()

    def close(self):
        while self.descriptors:
            os.close(self.descriptors.pop())

    def path(self):
        names = self.chance.choices(ODD_NAMES, k=self.chance.choice([1, 1, 1, 2]))
        return Path(self.chance.choice([self.top, self.top, ""]), *names)

    def descriptor(self):
        return self.chance.choice(self.descriptors)

    def data(self):
        return self.chance.randbytes(self.chance.choice([1, 5, 100, 5000]))

    def number(self):
        return self.chance.choice([0, 1, 7, 4096, 70_000])

    def do_open(self):
        flags = os.O_RDWR | os.O_CREAT | self.chance.choice(OPEN_FLAGS)
        self.descriptors.append(os.open(self.path(), flags, self.chance.choice([0o666, 0o740])))

    def do_open_unnamed(self):
        self.descriptors.append(os.open(self.top, os.O_RDWR | os.O_TMPFILE))

    def do_reopen(self):
        self.descriptors.append(os.open(f"/proc/self/fd/{self.descriptor()}", os.O_RDWR))

    def do_close(self):
        os.close(self.descriptors.pop(self.descriptors.index(self.descriptor())))

    def do_dup(self):
        self.descriptors.append(os.dup(self.descriptor()))

    def do_dup2(self):
        os.dup2(self.descriptor(), self.descriptor())

    def do_set_flags(self):
        fcntl.fcntl(self.descriptor(), fcntl.F_SETFL, self.chance.choice([0, os.O_APPEND]))

    def do_write(self):
        os.write(self.descriptor(), self.data())

    def do_writev(self):
        os.writev(self.descriptor(), [self.data(), self.data()])

    def do_pwrite(self):
        os.pwrite(self.descriptor(), self.data(), self.number())

    def do_pwritev(self):
        flags = self.chance.choice([0, RWF_APPEND, RWF_DSYNC])
        transfer(libc.pwritev2, self.descriptor(), self.data(), self.chance.choice([-1, 3]), flags)

    def do_read(self):
        os.read(self.descriptor(), self.number())

    def do_preadv(self):
        transfer(libc.preadv2, self.descriptor(), b"...", self.chance.choice([-1, 0]), 0)

    def do_seek(self):
        os.lseek(self.descriptor(), self.number(), self.chance.choice([0, 1, 2]))

    def do_truncate(self):
        os.truncate(self.chance.choice([self.path(), self.descriptor()]), self.number())

    def do_allocate(self):
        os.posix_fallocate(self.descriptor(), self.number(), 10)

    def do_copy_range(self):
        offsets = self.chance.choices([None, 0, 3], k=2)
        source, target = (
            None if at is None else ctypes.byref(ctypes.c_int64(at)) for at in offsets
        )
        size = ctypes.c_size_t(self.number())
        libc.copy_file_range(self.descriptor(), source, self.descriptor(), target, size, 0)

    def do_sendfile(self):
        target, source = self.descriptor(), self.descriptor()
        if not os.path.sameopenfile(target, source):
            os.sendfile(target, source, self.chance.choice([None, 1]), self.number())

    def do_copy(self):
        shutil.copy2(self.path(), self.path())

    def do_sync(self):
        self.chance.choice([os.fsync, os.fdatasync])(self.descriptor())

    def do_sync_path(self):
        sync(self.path().parent)

    def do_mkdir(self):
        os.mkdir(self.path())

    def do_rmdir(self):
        os.rmdir(self.path())

    def do_chdir(self):
        os.chdir(self.chance.choice([self.top, self.path()]))

    def do_rename(self):
        os.rename(self.path(), self.path())

    def do_exchange(self):
        exchange(self.path(), self.path())

    def do_unlink(self):
        os.unlink(self.path())

    def do_link(self):
        os.link(self.path(), self.path(), follow_symlinks=self.chance.random() < 0.5)

    def do_link_descriptor(self):
        link_descriptor(self.descriptor(), self.path())

    def do_symlink(self):
        os.symlink(self.path(), self.path())

    def do_chmod(self):
        os.chmod(
            self.chance.choice([self.path(), self.descriptor()]), self.chance.choice([0o700, 0o751])
        )

    def do_thread(self):
        thread = threading.Thread(target=self.run, args=[3])
        thread.start()
        thread.join()

    def do_fork(self):
        seed = self.chance.random()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            try:
                self.chance.seed(seed)
                os.umask(0o077)
                self.run(4)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


def populate(top):
    (top / "d").mkdir(parents=True)
    for number, name in enumerate(["a", "b", "d/a"], 1):
        (top / name).write_bytes(bytes([number]) * (10 if number == 2 else 9000))
    (top / "s").symlink_to("a")


def change_once(top, chance, *, widely=False):
    """Make one change of the kinds that only a real folder has, and return its name.

    `widely` adds mappings and new directories. Without it, a seed keeps its meaning.
    """
    names = ["a", "b", "c", "d/a", "d/b", "s"] + ["e/a", "e/f/a", "n"] * widely
    path, other = (top / name for name in chance.sample(names, 2))
    data = bytes([chance.randint(10, 250)]) * chance.choice([6, 4096, 8192])
    place = chance.choice([0, 4096, 5000, 12288])

    def through(act, flags=0):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags)
        try:
            act(descriptor)
        finally:
            os.close(descriptor)

    changes = {
        "pwrite": lambda: through(lambda fd: os.pwrite(fd, data, place)),
        "dsync": lambda: through(lambda fd: os.pwrite(fd, data, place), os.O_DSYNC),
        "append": lambda: through(lambda fd: os.write(fd, data), os.O_APPEND),
        "truncate": lambda: os.truncate(path, place),
        "allocate": lambda: through(lambda fd: os.posix_fallocate(fd, place, 4096)),
        "fsync": lambda: through(os.fsync),
        "fdatasync": lambda: through(os.fdatasync),
        "syncfs": lambda: through(libc.syncfs),
        "sync directory": lambda: sync(path.parent),
        "chmod": lambda: os.chmod(chance.choice([path, top / "d"]), chance.choice([0o700, 0o751])),
        "link": lambda: os.link(path, other, follow_symlinks=False),
        "symlink": lambda: os.symlink(chance.choice("ab"), path),
        "rename": lambda: os.rename(path, other),
        "exchange": lambda: exchange(path, other),
        "unlink": lambda: os.unlink(path),
        "copy": lambda: shutil.copyfile(path, other),
    }

    def through_a_mapping(descriptor, then):
        size = os.fstat(descriptor).st_size or os.ftruncate(descriptor, 9000) or 9000
        with mmap.mmap(descriptor, size) as mapped:
            for at in chance.choices(range(size), k=chance.randint(1, 3)):
                mapped[at] = data[0]
            then(mapped, descriptor)

    def mapping(then):
        return lambda: through(lambda fd: through_a_mapping(fd, then))

    def new_and_synced(then):
        path.parent.mkdir(parents=True, exist_ok=True)
        through(lambda fd: (os.write(fd, data * chance.randint(0, 1)), then(fd)))

    if widely:
        changes |= {
            "map": mapping(lambda mapped, fd: None),
            "msync": mapping(lambda mapped, fd: mapped.flush()),
            "msync a page": mapping(lambda mapped, fd: mapped.flush(0, min(len(mapped), 4096))),
            "map and fsync": mapping(lambda mapped, fd: os.fsync(fd)),
            "rewrite": lambda: through(lambda fd: os.write(fd, data), os.O_TRUNC),
            "mkdir": lambda: (top / chance.choice(["e", "e/f"])).mkdir(parents=True),
            "move directory": lambda: os.rename(*(top / n for n in chance.sample(DIRECTORIES, 2))),
            "write and fsync": lambda: new_and_synced(os.fsync),
            "write and fdatasync": lambda: new_and_synced(os.fdatasync),
        }
    name = chance.choice([*changes])
    try:
        changes[name]()
    except (OSError, shutil.Error):
        return change_once(top, chance, widely=widely)
    return name
