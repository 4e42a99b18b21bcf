"""Puts a crash state into words: where the power went, what was lost, and which sync was due."""

from __future__ import annotations

from typing import NamedTuple

from tfenv._text import printable
from tfenv.errors import redact
from tfenv.testing._crash.inodes import DirectoryInode, Inode, NameChange
from tfenv.testing._crash.journal import (
    AtRisk,
    Edited,
    FileSynced,
    NameChanged,
    Operation,
    PermissionsChanged,
    Settled,
)
from tfenv.testing._crash.tearing import LOST, Damages, Landed
from tfenv.testing._source import Origin, Program

_MOST_LOSSES_SHOWN = 12
_LONGEST_REPEATED_COMMAND = 40
_WHO_CAN_LEAVE_IT = {
    ("ext4", "xfs", "btrfs"): "ext4, XFS and Btrfs can leave this state.",
    ("btrfs",): "Btrfs can leave this state, but ext4 and XFS cannot.",
    (): "POSIX allows this state, but ext4, XFS and Btrfs cannot leave it.",
}


class Report(NamedTuple):
    """`damages` holds every operation up to number `cut` that did not survive whole.

    `filesystems` are the real ones that can leave the state, and `event` is what ended the work.
    """

    operations: list[Operation]
    cut: int
    damages: Damages
    marks: tuple[object, ...]
    filesystems: tuple[str, ...]
    event: str = "Power cut"

    def in_full(self) -> str:
        operation, marks = self.operations[self.cut], self.marks
        quoted: set[Program] = set()
        lines = [f"{self.event} after {operation.text}", *_quote(operation.origin, "  ", quoted)]
        if marks:
            last = ["..."] * (len(marks) > 8) + [repr(mark) for mark in marks[-8:]]
            lines.append(f"Marks passed: {', '.join(last)}")
        reasons = {n: self._why(n) for n in self._losses_to_show()}
        for reason in dict.fromkeys(reasons.values()):
            lines.append(f"Because {reason}:")
            for n in reasons:
                if reasons[n] == reason:
                    lines.append(f"  {self._what(n)}")
                    lines += _quote(self.operations[n].origin, "    ", quoted)
        if len(self.damages) > len(reasons):
            lines.append(f"And {len(self.damages) - len(reasons)} more changes were lost.")
        if not reasons:
            lines.append("All that was done on disk until then survived.")
        for place in self._mounts_in_memory():
            lines.append(f"What {place!r} held is gone: it is only memory.")
        # Work on buckets alone risks nothing that a disk's filesystem decides.
        if any(isinstance(each.effect, AtRisk) for each in self.operations):
            lines.append(_WHO_CAN_LEAVE_IT[self.filesystems])
        return "\n".join(map(shown, lines))

    def in_brief(self) -> str:
        operation = self.operations[self.cut]
        text = f"{self.event.lower()} after {operation.text}{_at(operation.origin)}"
        if first := min(self.damages, default=None):
            text += f"; {self._why(first)}: {self._what(first)}{_at(self.operations[first].origin)}"
        if len(self.damages) > 1:
            text += f", and {len(self.damages) - 1} more"
        if "ext4" not in self.filesystems:
            text += "; not on ext4 or XFS" if self.filesystems else "; not on ext4, XFS or Btrfs"
        return shown(text)

    def _losses_to_show(self) -> list[int]:
        """Take a few from each of the files changed last, so that a long log hides no other."""
        numbers = sorted(self.damages)
        if len(numbers) <= _MOST_LOSSES_SHOWN:
            return numbers
        by_sync: dict[Inode, list[int]] = {}
        for number in numbers:
            effect = self.operations[number].effect
            assert isinstance(effect, AtRisk)
            by_sync.setdefault(_due_for_sync(effect), []).append(number)
        latest = sorted(by_sync.values(), key=max)[-_MOST_LOSSES_SHOWN:]
        return sorted(n for each in latest for n in each[: _MOST_LOSSES_SHOWN // len(latest)])

    def _what(self, number: int) -> str:
        text, damage = self.operations[number].text, self.damages[number]
        if damage is LOST:
            return f"lost {text}"
        if isinstance(damage, Landed):
            return f"tore {text}: {self._what_landed(number, damage)}"
        if isinstance(effect := self.operations[number].effect, Edited) and effect.data is None:
            return (
                f"tore {text}: the size is the old one, with zeros at [{damage.start}:{damage.end}]"
            )
        if damage.stop == damage.end:
            return f"tore {text}: the file grew part of the way, with zeros"
        if damage.stop:
            return f"tore {text}: only its bytes [{damage.end}:{damage.stop}] are there"
        if damage.resizes:
            return f"tore {text}: its bytes [{damage.start}:{damage.end}] are zeros or stale"
        return f"tore {text}: it stops after byte {damage.start}"

    def _what_landed(self, number: int, damage: Landed) -> str:
        edit = self.operations[number].effect
        assert isinstance(edit, Edited)
        spans = [f"[{start - edit.offset}:{end - edit.offset}]" for start, end in damage.spans]
        listed = ", ".join(spans[:4] + ["..."] * (len(spans) > 4))
        if edit.data is None:
            return f"the size is the old one, with zeros at {listed}"
        there = f"only its bytes {listed} are there" if spans else "none of its bytes are there"
        return there + f", in a file of {damage.length} bytes" * (damage.length is not None)

    def _why(self, number: int) -> str:
        effect = self.operations[number].effect
        assert isinstance(effect, AtRisk)
        due = _due_for_sync(effect)
        subject = (
            f"the {'directory' if isinstance(due, DirectoryInode) else 'file'} {effect.path!r}"
        )
        for later in range(number + 1, len(self.operations)):
            operation = self.operations[later]
            match effect, operation.effect:
                case Edited() as edit, FileSynced() as sync if sync.covers(number, edit):
                    if sync.succeeded:
                        return f"{subject} was not synced until later{_at(operation.origin)}"
                    if later <= self.cut:
                        return f"the sync of {subject} failed{_at(operation.origin)}"
                case Edited(), _:
                    pass
                case _, Settled(_, conditional) if (
                    conditional and effect.change in conditional.changes and later <= self.cut
                ):
                    return f"{subject} was itself lost"
                case _, Settled(changes) | FileSynced(changes=changes) if effect.change in changes:
                    return f"{subject} was not synced until later{_at(operation.origin)}"
        if isinstance(effect, PermissionsChanged):
            return f"{subject} had no fsync after its permissions changed"
        was_before = any(_is_sync_of(operation, due) for operation in self.operations[:number])
        return f"{subject} was never synced" + " afterwards" * was_before

    def _mounts_in_memory(self) -> list[str]:
        places = []
        for operation in self.operations[: self.cut + 1]:
            match operation.effect:
                case NameChanged(change) | Settled([NameChange() as change]):
                    lineage = change.slots()[0][0].lineage()
                    if lineage[0].device.is_volatile:
                        places.append(next(d for d in lineage if d.is_mount_point).path())
        return sorted(set(places))


def _due_for_sync(effect: AtRisk) -> Inode:
    if isinstance(effect, NameChanged):
        return effect.change.slots()[-1][0]
    return effect.file if isinstance(effect, Edited) else effect.change.inode


def _is_sync_of(operation: Operation, inode: Inode) -> bool:
    if isinstance(operation.effect, FileSynced):
        return operation.effect.file in (None, inode)
    changes = operation.effect.changes if isinstance(operation.effect, Settled) else ()
    names = (change for change in changes if isinstance(change, NameChange))
    return any(slot[0] is inode for change in names for slot in change.slots())


def _at(origin: Origin | None) -> str:
    return f" ({origin.brief()})" if origin else ""


def _quote(origin: Origin | None, indent: str, quoted: set[Program]) -> list[str]:
    """A long command is given in full only once."""
    if isinstance(origin, Program) and len(origin.command) > _LONGEST_REPEATED_COMMAND:
        if origin in quoted and not origin.during:
            return [f"{indent}by `{origin.command.split()[0]} ...`, as above"]
        quoted.add(origin)
    return [f"{indent}{origin}"] if origin else []


def shown(text: str) -> str:
    return printable(redact(text))
