"""`GFile`'s writing side: writes at any position, over files that can only grow."""

from __future__ import annotations

from tfenv._fork import call_after_fork
from tfenv.env import Env
from tfenv.errors import PermissionDeniedError
from tfenv.fs import WritableFile
from tfenv.fs._ops.copies import CHUNK_BYTES

_LARGEST_PATCH_BYTES = 64 << 20


class Editor:
    """Appends at the end of the file. Anywhere else it gathers a patch, and rewrites the file."""

    def __init__(self, env: Env, path: str, action: str) -> None:
        self._env = env
        self._path = path
        self._only_appends = action == "a"
        opener = env.new_writable_file if action == "w" else env.new_appendable_file
        self._tail: WritableFile | None = opener(path)
        self.length = self._tail.tell()
        self.position = 0
        self.is_staged = self._tail._usable_writer().staged
        self.has_last_words = False  # The handler of a failed block has written, so it wants this.
        self._patch = bytearray()
        call_after_fork(Editor._leave_patch_to_parent, self)

    def write(self, data: bytes | memoryview) -> None:
        if self._only_appends or (self.position == self.length and not self._patch):
            self._tail = self._tail or self._env.new_appendable_file(self._path)
            self._tail.append(data)
            self.position = self.length = self.length + len(data)
            return
        self._patch += data
        self.position += len(data)
        self.length = max(self.length, self.position)
        if len(self._patch) > _LARGEST_PATCH_BYTES:
            self.publish()

    def seek(self, position: int) -> None:
        self.publish()
        self.position = position

    def refuse_to_move(self, position: int) -> None:
        """Fail for good if `position` is not the end, since the caller may swallow the error."""
        if self._tail and position != self.length:
            reason = "A file that is only written cannot seek; open it in mode 'w+b'"
            self._tail._give_up(PermissionDeniedError(reason, filename=self._path))

    def flush(self) -> None:
        if self._patch:
            self.publish()
        elif self._tail:
            (self._tail.sync if self.is_staged else self._tail.flush)()

    def publish(self) -> None:
        """Make all that was written readable, on an object store too."""
        if self._tail:
            self._tail.close()
            self._tail = None
        if self._patch:
            self._rewrite()
            self._patch = bytearray()

    def _leave_patch_to_parent(self) -> None:
        self._patch = bytearray()

    def abort(self, *exception: object) -> None:
        if self._tail:
            self._tail.__exit__(*exception)

    def _rewrite(self) -> None:
        with (
            self._env.new_random_access_file(self._path) as old,
            self._env.new_writable_file(self._path, atomic=True) as new,
        ):

            def keep(start: int, end: int) -> None:
                for offset in range(start, end, CHUNK_BYTES):
                    new.append(old.read(offset, min(CHUNK_BYTES, end - offset)))

            keep(0, self.position - len(self._patch))
            new.append(self._patch)
            keep(self.position, old.size())
