"""Lets traced code put a note among its own calls in the log."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any

from tfenv.testing._trace.log import Call

START, END, MARK, KEPT_MARK, LINE = range(5)
# The relay reads mapped files at each note to -2, and looks for earlier mappings at one to -3.
_DESCRIPTORS = {START: -3, END: -2, MARK: -2, KEPT_MARK: -2, LINE: -1}


class Notes:
    """A note is a write to a negative descriptor, which fails and harms nothing."""

    def __init__(self) -> None:
        self._token = os.urandom(16)  # Only a write that begins with this is ever unpickled.

    def send(self, kind: int, value: object = None) -> None:
        note = self._token + pickle.dumps((kind, value))
        with contextlib.suppress(OSError):
            os.write(_DESCRIPTORS[kind], note)

    def read(self, call: Call) -> tuple[int, Any] | None:
        if call.name != "write" or not call.arguments.startswith(('-1, "', '-2, "', '-3, "')):
            return None
        if not (note := call.texts[0].read()).startswith(self._token):
            return None
        kind, value = pickle.loads(note.removeprefix(self._token))
        return kind, value
