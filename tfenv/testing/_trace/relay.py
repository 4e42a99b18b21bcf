"""Starts strace, and copies its log to a file, adding what was written through mappings.

This runs as a script with nothing but the standard library, and few modules of that, so that it
starts quickly: `relay.py LOG_DESCRIPTOR LOG_LIMIT FOLDER TERMINAL STRACE ARGS...`.

No call shows a write through a mapping, so mapped files are read whenever the program syncs, marks,
unmaps, copies or changes a name. The program must stand still meanwhile. strace lets a thread go on
only once it has logged the call's result, and here it pads each line to twice what its pipe holds.
So a thread waits until this script has acted on the start of its line, however busy the machine is.
"""

import ctypes
import fcntl
import os
import resource
import stat
import sys

_PR_SET_PDEATHSIG, _SIGKILL, _SIGTERM, _SIGXFSZ, _SIGIO, _SIG_IGN = 1, 9, 15, 25, 29, 1
_PAGE_BYTES, _PIECE_BYTES, _MOST_BYTES = 4096, 1 << 16, 2 << 30
_HEAD_BYTES = 256  # The arguments that matter here are within this much of a line.
_SYNCS = (b"fsync", b"fdatasync", b"msync", b"sync", b"syncfs")
_COPIES = (b"sendfile", b"copy_file_range", b"splice")
_RENAMES = (b"rename", b"renameat", b"renameat2", b"link", b"linkat", b"unlink", b"unlinkat")


class _MappedFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, status = descriptor, os.fstat(descriptor)
        self.identity = b"%d, %d" % (status.st_dev, status.st_ino)
        self.is_writable = False
        self.pieces: dict[int, bytes] | None = None  # This is the last reading, less its zeros.

    def reading(self) -> list[bytes]:
        """Return the arguments of a line that has each page that differs from the last reading."""
        size = min(os.fstat(self.descriptor).st_size, _MOST_BYTES)
        arguments = [b"%s, %d, %d" % (self.identity, size, self.pieces is None)]
        old_pieces, self.pieces, zeros = self.pieces or {}, {}, bytes(_PIECE_BYTES)
        for start in range(0, size, _PIECE_BYTES):
            new = os.pread(self.descriptor, _PIECE_BYTES, start).ljust(_PIECE_BYTES, b"\0")
            if new != zeros:
                self.pieces[start] = new
            if new != (old := old_pieces.get(start, zeros)):
                for at in range(0, _PIECE_BYTES, _PAGE_BYTES):
                    if (page := new[at : at + _PAGE_BYTES]) != old[at : at + _PAGE_BYTES]:
                        arguments.append(b'%d, "%s"' % (start + at, _escaped(page)))
        return arguments

    def has_writers(self) -> bool:
        """Linux grants a read lease only if no process has the file open or mapped to write."""
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return True
        return False


class _Mappings:
    """Adds lines to the log in strace's own form, for the rules in `mapping_calls.py`."""

    def __init__(self, log: int, folder: str, terminal: str, pids: list[int]) -> None:
        self._log, self._folder, self._pids = log, folder + "/", pids
        self._device = os.stat(folder).st_dev
        self._terminal = b"<%s>" % _escaped(os.fsencode(terminal))
        self._files: dict[int, _MappedFile] = {}  # The keys are inode numbers.
        self._lengths: set[int] = set()  # These set their mappings apart from malloc's.
        self._task, self._prefix = 0, b""

    def look_at(self, head: bytes) -> None:
        if not (self._files or b"MAP_SHARED" in head or b" write(-3," in head):
            return
        task, time, call = head.split(None, 2)
        self._task, self._prefix = int(task), b"%s %s " % (task, time)
        name, _, rest = call.partition(b"(")
        arguments = rest.partition(b")")[0].partition(b" <unf")[0].split(b", ")
        if name == b"mmap" and b"MAP_SHARED" in arguments[3] and b"<" in arguments[4]:
            self._lengths.add(int(arguments[1]))
            self._mapped(int(arguments[4].partition(b"<")[0]), b"PROT_WRITE" in arguments[2])
        elif b"mprotect" in name:  # If its line is split in two, the second half counts.
            self._find_writable(self._task)
        elif name == b"write" and arguments[0] == b"-3":
            self._start()
        elif name == b"msync" and b"MS_SYNC" in arguments[2]:
            self._read(self._note_spans(int(arguments[0], 16), int(arguments[1])))
        elif name in _SYNCS[:2] and b"<" in arguments[0]:
            self._read([os.stat(self._link(int(arguments[0].partition(b"<")[0]))).st_ino])
        elif name in _COPIES or b"FICLONE" in rest:
            self._read([*self._files])
        elif name in _SYNCS or name in _RENAMES or b"O_CREAT" in rest:
            self._read([])
        elif name == b"munmap":
            if int(arguments[1]) in self._lengths:
                self._read([])
        elif name.startswith(b"write") and (arguments[0] == b"-2" or self._terminal in rest):
            self._read([])

    def _start(self) -> None:
        for file in self._files.values():
            file.pieces = None
        for pid in self._pids:
            for _, _, _, _, path in _shared_mappings(pid):
                if path.startswith(self._folder) and os.path.isfile(path):
                    self._watch(path)
            self._find_writable(pid)

    def _mapped(self, descriptor: int, is_writable: bool) -> None:
        status = os.stat(link := self._link(descriptor))
        is_near = status.st_dev == self._device or os.readlink(link).startswith(self._folder)
        if is_near and stat.S_ISREG(status.st_mode) and os.lstat(link).st_mode & stat.S_IWUSR:
            file = self._watch(link)
            file.is_writable |= is_writable
            target = _escaped(os.fsencode(os.readlink(link)))
            self._add(b"mapped_file", [file.identity, b"%d<%s>" % (descriptor, target)])

    def _watch(self, path: str) -> _MappedFile:
        if (number := os.stat(path).st_ino) not in self._files:
            self._files[number] = _MappedFile(os.open(path, os.O_RDONLY))
        return self._files[number]

    def _find_writable(self, task: int) -> None:
        if not all(file.is_writable for file in self._files.values()):
            for _, is_writable, _, number, _ in _shared_mappings(task):
                if is_writable and number in self._files:
                    self._files[number].is_writable = True

    def _note_spans(self, address: int, length: int) -> list[int]:
        """Say which bytes of which files an `msync` saves, and return those files."""
        synced, end = [], address + length + -length % _PAGE_BYTES
        for addresses, _, offset, number, _ in _shared_mappings(self._task):
            low, high = max(address, addresses.start), min(end, addresses.stop)
            if low < high and number in self._files:
                span = [b"%d" % (at - addresses.start + offset) for at in (low, high)]
                self._add(b"mapped_span", [self._files[number].identity, *span])
                synced.append(number)
        return synced

    def _read(self, synced: list[int]) -> None:
        """A file outside the folder may yet move in, so it is read when it is itself synced."""
        for number, file in [*self._files.items()]:
            is_inside = os.readlink(f"/proc/self/fd/{file.descriptor}").startswith(self._folder)
            has_writers = file.has_writers()
            if file.is_writable and (is_inside or number in synced):
                self._add(b"mapped_bytes", file.reading())
            is_gone = not os.fstat(file.descriptor).st_nlink
            if not has_writers and (is_inside or is_gone or not file.is_writable):
                os.close(self._files.pop(number).descriptor)

    def _link(self, descriptor: int) -> str:
        return f"/proc/{self._task}/fd/{descriptor}"

    def _add(self, name: bytes, arguments: list[bytes]) -> None:
        _write(self._log, b"%s%s(%s) = 0\n" % (self._prefix, name, b", ".join(arguments)))


def _shared_mappings(task: int) -> list[tuple[range, bool, int, int, str]]:
    """Return each one's addresses, whether it is writable, its offset, inode number and path."""
    try:
        with open(f"/proc/{task}/maps", "rb") as maps:
            rows = [line.rstrip(b"\n").split(None, 5) for line in maps if b"s " in line[:40]]
    except OSError:  # The process has ended.
        return []
    return [
        (
            range(*(int(address, 16) for address in row[0].split(b"-"))),
            b"w" in row[1],
            int(row[2], 16),
            int(row[4]),
            os.fsdecode(row[-1]),
        )
        for row in rows
    ]


def _escaped(data: bytes) -> bytes:
    return b"\\x" + data.hex("x").encode().replace(b"x", b"\\x")


def _write(log: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(log, data) :]
    except OSError as error:
        sys.exit(error.strerror)


def _relay(pipe: int, pipe_bytes: int, log: int, mappings: _Mappings) -> None:
    line, has_looked = b"", False
    while piece := os.read(pipe, pipe_bytes):
        while piece:
            part, newline, piece = piece.partition(b"\n")
            line += part
            if not has_looked and (newline or len(line) >= _HEAD_BYTES):
                has_looked = True
                try:  # noqa: SIM105
                    mappings.look_at(line[:pipe_bytes].rstrip())
                except (OSError, ValueError, IndexError):
                    pass  # The call is one that fails, or its process has been killed.
            if newline:
                call, equals, result = line.rpartition(b" = ")
                _write(log, call.rstrip() + equals + result + newline)
                line, has_looked = b"", False
            elif len(line) > 4 * pipe_bytes:
                _write(log, line)
                line = b""


def main() -> None:
    log, limit, folder, terminal, *command = sys.argv[1:]
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    # The kernel ends this when the log reaches this size, and the program goes on untraced.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = int(limit) if most == resource.RLIM_INFINITY else min(int(limit), most)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for number in _SIGXFSZ, _SIGTERM:  # Python ignores the first, and the program may the second.
        libc.signal(number, None)
        libc.sigrelse(number)
    libc.signal(_SIGIO, ctypes.c_void_p(_SIG_IGN))  # This comes if a lease is in someone's way.
    # The pids come once the parent has allowed this to trace, and none if the parent has died.
    if not (pids := [*map(int, sys.stdin.buffer.readline().split())]):
        return
    reader, writer = os.pipe()
    pipe_bytes = fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _PAGE_BYTES)
    command += ["-a", str(2 * pipe_bytes + 2 * _HEAD_BYTES), "-o", f"/proc/self/fd/{writer}"]
    if not (strace := os.fork()):
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
        os.set_inheritable(writer, True)
        os.execv(command[0], [*command, *(f"--attach={pid}" for pid in pids)])
    os.close(writer)
    libc.signal(_SIGTERM, ctypes.c_void_p(_SIG_IGN))  # It is for strace, whose log must be drained.
    _relay(reader, pipe_bytes, int(log), _Mappings(int(log), folder, terminal, pids))
    status = os.waitstatus_to_exitcode(os.waitpid(strace, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
