"""Puts a crash state into words: where the power went, what was lost, and which sync was due."""

from __future__ import annotations

import linecache
import os
from typing import NamedTuple

from tfenv._text import printable
from tfenv.errors import redact
from tfenv.testing._crash.journal import (
    Edited,
    FileSynced,
    NamesSynced,
    Published,
    Renamed,
    Site,
    Step,
)
from tfenv.testing._crash.tearing import LOST, Damage, Damages

_MOST_LOSSES_SHOWN = 12


class _Loss(NamedTuple):
    what: str
    site: Site | None
    why: str


class Report:
    """`damages` holds every step up to `cut` that did not survive whole."""

    def __init__(self, steps: list[Step], cut: int, damages: Damages) -> None:
        self._steps = steps
        self._cut = cut
        self._damages = damages

    def in_full(self, marks: tuple[object, ...]) -> str:
        step = self._steps[self._cut]
        lines = [f"Power cut after {step.action}", *_quote(step.site, "  ")]
        if marks:
            shown = ["..."] * (len(marks) > 8) + [repr(mark) for mark in marks[-8:]]
            lines.append(f"Marks passed: {', '.join(shown)}")
        losses = self._losses()
        for why in dict.fromkeys(loss.why for loss in losses):
            lines.append(f"Because {why}:")
            for loss in losses:
                if loss.why == why:
                    lines += [f"  {loss.what}", *_quote(loss.site, "    ")]
        if len(self._damages) > len(losses):
            lines.append(f"And {len(self._damages) - len(losses)} more changes were lost.")
        if not losses:
            lines.append("All that was done on disk until then survived.")
        lines += [f"What {place!r} held is gone: it is only memory." for place in self._volatile()]
        return "\n".join(map(_shown, lines))

    def in_brief(self) -> str:
        step, losses = self._steps[self._cut], self._losses()
        text = f"power cut after {step.action}{_at(step.site)}"
        if losses:
            text += f"; {losses[0].why}: {losses[0].what}{_at(losses[0].site)}"
        if len(self._damages) > 1:
            text += f", and {len(self._damages) - 1} more"
        return _shown(text)

    def _losses(self) -> list[_Loss]:
        numbers = sorted(self._damages)[:_MOST_LOSSES_SHOWN]
        return [
            _Loss(_what(self._steps[n], self._damages[n]), self._steps[n].site, self._why(n))
            for n in numbers
        ]

    def _why(self, number: int) -> str:
        effect = self._steps[number].effect
        assert isinstance(effect, Renamed | Edited)
        is_name = isinstance(effect, Renamed)
        subject = f"the {'directory' if is_name else 'file'} {effect.path!r}"
        for later in range(number + 1, len(self._steps)):
            step = self._steps[later]
            match effect, step.effect:
                case Edited(file), FileSynced(synced, succeeded) if synced is file:
                    if succeeded:
                        return f"{subject} was not synced until later{_at(step.site)}"
                    if later <= self._cut:
                        return f"the sync of {subject} failed{_at(step.site)}"
                case Renamed(move), NamesSynced(moves, promise):
                    if promise and move in promise.moves and later <= self._cut:
                        return f"{subject} was itself lost"
                    if move in moves:
                        return f"{subject} was not synced until later{_at(step.site)}"
        was_before = any(_is_sync_of(step, effect) for step in self._steps[:number])
        return f"{subject} was never synced" + " afterwards" * was_before

    def _volatile(self) -> list[str]:
        places = []
        for step in self._steps[: self._cut + 1]:
            if isinstance(step.effect, Renamed | Published):
                directory = step.effect.move.slots()[0][0]
                if directory.volume.mount.is_volatile:
                    places.append(next(d for d in directory.lineage() if d.is_mount_point).path())
        return sorted(set(places))


def _is_sync_of(step: Step, change: Renamed | Edited) -> bool:
    if isinstance(change, Edited):
        return isinstance(step.effect, FileSynced) and step.effect.file is change.file
    directory = change.move.slots()[-1][0]
    return isinstance(step.effect, NamesSynced) and any(
        slot[0] is directory for move in step.effect.moves for slot in move.slots()
    )


def _what(step: Step, damage: Damage) -> str:
    if damage is LOST:
        return f"lost {step.action}"
    if damage.resizes:
        return f"tore {step.action}: its bytes [{damage.start}:{damage.end}] are zeros or stale"
    return f"tore {step.action}: it stops after byte {damage.start}"


def _at(site: Site | None) -> str:
    return f" ({os.path.basename(site.filename)}:{site.line})" if site else ""


def _quote(site: Site | None, indent: str) -> list[str]:
    if not site:
        return []
    filename = site.filename.removeprefix(os.path.join(os.getcwd(), ""))
    source = linecache.getline(site.filename, site.line).strip()
    return [f"{indent}{filename}:{site.line}: {source}".removesuffix(": ")]


def _shown(text: str) -> str:
    return printable(redact(text))
