"""Puts a crash state into words: where the power went, what was lost, and which sync was due."""

from __future__ import annotations

import os
from typing import NamedTuple

from tfenv._text import printable
from tfenv.errors import redact
from tfenv.testing._crash.journal import Edited, FileSynced, NameChanged, Operation, Settled
from tfenv.testing._crash.tearing import LOST, Damages
from tfenv.testing._source import Site

_MOST_LOSSES_SHOWN = 12


class Report(NamedTuple):
    """`damages` holds every operation up to number `cut` that did not survive whole."""

    operations: list[Operation]
    cut: int
    damages: Damages
    marks: tuple[object, ...]

    def in_full(self) -> str:
        operation, marks = self.operations[self.cut], self.marks
        lines = [f"Power cut after {operation.text}", *_quote(operation.site, "  ")]
        if marks:
            shown = ["..."] * (len(marks) > 8) + [repr(mark) for mark in marks[-8:]]
            lines.append(f"Marks passed: {', '.join(shown)}")
        reasons = {n: self._why(n) for n in sorted(self.damages)[:_MOST_LOSSES_SHOWN]}
        for reason in dict.fromkeys(reasons.values()):
            lines.append(f"Because {reason}:")
            for n in reasons:
                if reasons[n] == reason:
                    lines += [f"  {self._what(n)}", *_quote(self.operations[n].site, "    ")]
        if len(self.damages) > len(reasons):
            lines.append(f"And {len(self.damages) - len(reasons)} more changes were lost.")
        if not reasons:
            lines.append("All that was done on disk until then survived.")
        for place in self._mounts_in_memory():
            lines.append(f"What {place!r} held is gone: it is only memory.")
        return "\n".join(map(_shown, lines))

    def in_brief(self) -> str:
        operation = self.operations[self.cut]
        text = f"power cut after {operation.text}{_at(operation.site)}"
        if first := min(self.damages, default=None):
            text += f"; {self._why(first)}: {self._what(first)}{_at(self.operations[first].site)}"
        if len(self.damages) > 1:
            text += f", and {len(self.damages) - 1} more"
        return _shown(text)

    def _what(self, number: int) -> str:
        text, damage = self.operations[number].text, self.damages[number]
        if damage is LOST:
            return f"lost {text}"
        if damage.resizes:
            return f"tore {text}: its bytes [{damage.start}:{damage.end}] are zeros or stale"
        return f"tore {text}: it stops after byte {damage.start}"

    def _why(self, number: int) -> str:
        effect = self.operations[number].effect
        assert isinstance(effect, NameChanged | Edited)
        subject = f"the {'file' if isinstance(effect, Edited) else 'directory'} {effect.path!r}"
        for later in range(number + 1, len(self.operations)):
            operation = self.operations[later]
            match effect, operation.effect:
                case Edited(file), FileSynced(synced, succeeded) if synced is file:
                    if succeeded:
                        return f"{subject} was not synced until later{_at(operation.site)}"
                    if later <= self.cut:
                        return f"the sync of {subject} failed{_at(operation.site)}"
                case NameChanged(change), Settled(changes, conditional):
                    if conditional and change in conditional.changes and later <= self.cut:
                        return f"{subject} was itself lost"
                    if change in changes:
                        return f"{subject} was not synced until later{_at(operation.site)}"
        was_before = any(_is_sync_of(operation, effect) for operation in self.operations[:number])
        return f"{subject} was never synced" + " afterwards" * was_before

    def _mounts_in_memory(self) -> list[str]:
        places = []
        for operation in self.operations[: self.cut + 1]:
            match operation.effect:
                case NameChanged(change) | Settled([change]):
                    lineage = change.slots()[0][0].lineage()
                    if lineage[0].device.is_volatile:
                        places.append(next(d for d in lineage if d.is_mount_point).path())
        return sorted(set(places))


def _is_sync_of(operation: Operation, effect: NameChanged | Edited) -> bool:
    if isinstance(effect, Edited):
        return isinstance(operation.effect, FileSynced) and operation.effect.file is effect.file
    directory = effect.change.slots()[-1][0]
    return isinstance(operation.effect, Settled) and any(
        slot[0] is directory for change in operation.effect.changes for slot in change.slots()
    )


def _at(site: Site | None) -> str:
    return f" ({os.path.basename(site.filename)}:{site.line})" if site else ""


def _quote(site: Site | None, indent: str) -> list[str]:
    return [f"{indent}{site}"] if site else []


def _shown(text: str) -> str:
    return printable(redact(text))
