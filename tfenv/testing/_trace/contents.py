"""Works out where each write landed and which bytes it carried."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping

from tfenv.errors import ResourceExhaustedError, UnimplementedError
from tfenv.testing._crash.inodes import FileInode
from tfenv.testing._trace import limits
from tfenv.testing._trace.events import Copied, Wrote
from tfenv.testing._trace.names import Node
from tfenv.testing._trace.unlogged import DiskAtEnd


class Contents:
    """`files` has the bytes, as they are at this point of the replay, of each file that counts."""

    def __init__(self, files: Mapping[Node, FileInode], disk: DiskAtEnd) -> None:
        self.added_bytes = 0
        self.were_read: set[Node] = set()  # These have all that their mappings have written.
        self._files, self._disk = files, disk
        self._read_back: dict[Node, list[range]] = collections.defaultdict(list)

    def offset_of(self, write: Wrote) -> int:
        if write.flags & os.O_APPEND:
            return len(self._files[write.opening.node].data)
        return write.opening.position if write.offset is None else write.offset

    def first_of(self, writes: list[Wrote]) -> Wrote:
        """Choose among writes that overlapped in time the one whose bytes the file has next."""
        final = self._disk.data(writes[0].opening.node) or b""
        offset = self.offset_of(writes[0])
        rivals = [each for each in writes if each.offset is None and self.offset_of(each) == offset]
        fitting = [each for each in rivals if final.startswith(self._logged(each), offset)]
        return max(fitting, key=lambda each: each.size or 0, default=writes[0])

    def data_of(self, write: Wrote, offset: int) -> bytes:
        node = write.opening.node
        data = self._copied(write.source, write.size) if isinstance(write.source, Copied) else None
        if data is None and len(logged := self._logged(write)) == write.size:
            data = logged
        if data is not None:
            self.note_change(node, write.path, range(offset, offset + len(data)))
            return data
        # The bytes are nowhere but in the file, where they must have stayed.
        data = (self._disk.data(node) or b"")[offset:][: write.size]
        if not node.has_path() or len(data) < (write.size or 0):
            raise _not_known(write.path)
        span = range(offset, offset + len(data))
        self.note_change(node, write.path, span)
        spans = self._read_back[node]
        spans.append(
            range(spans.pop().start, span.stop) if spans and spans[-1].stop == offset else span
        )
        return data

    def note_change(self, node: Node, path: str, span: range) -> None:
        """Call this before the bytes in `span` are written."""
        self._check_was_not_read_back(node, path, span)
        self._count(span.stop - min(span.start, len(self._files[node].data)), path)

    def note_resize(self, node: Node, path: str, length: int) -> None:
        old_length = len(self._files[node].data)
        self._check_was_not_read_back(node, path, range(length, old_length))
        self._count(max(length - old_length, 0), path)

    def _check_was_not_read_back(self, node: Node, path: str, span: range) -> None:
        if any(max(span.start, e.start) < min(span.stop, e.stop) for e in self._read_back[node]):
            raise _not_known(path)

    def _count(self, added: int, path: str) -> None:
        self.added_bytes += added
        if self.added_bytes > limits.MOST_BYTES:
            raise ResourceExhaustedError(
                f"A recorded block may write {limits.in_words(limits.MOST_BYTES)} to the folder,"
                " holes in files included, and this one passed that",
                filename=path,
            )

    def _logged(self, write: Wrote) -> bytes:
        """Return the bytes that the log has, which stop short if the write was very long."""
        texts = write.source if isinstance(write.source, list) else []
        return b"".join([text.read() for text in texts])[: write.size]

    def _copied(self, source: Copied, count: int | None) -> bytes | None:
        if not source.opening:
            return None
        node, start = source.opening.node, source.offset
        start = source.opening.position if start is None else start
        if node in self._files and (not source.was_mapped or node in self.were_read):
            whole = self._files[node].data
        elif (unchanged := self._disk.unchanged_data(node)) is not None:
            whole = unchanged
        else:
            return None
        data = bytes(whole[start : None if count is None else start + count])
        return data if count in (None, len(data)) else None


def _not_known(path: str) -> UnimplementedError:
    return UnimplementedError(
        "The bytes of a write are not in the log, and the file no longer has them. They were copied"
        " by the kernel from a pipe or a changed file, or the write was longer than"
        f" {limits.LONGEST_LOGGED_WRITE >> 20} MiB. Write them with smaller, plain writes",
        filename=path,
    )
