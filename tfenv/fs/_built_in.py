"""The base of the backends that come with tfenv."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from tfenv._interrupts import import_whole
from tfenv.fs._interface import FileSystem

if TYPE_CHECKING:
    from tfenv.fs._retrier import Retrier

# These plain values are all that builds a backend, and all that a pickle holds of one. The keys
# are `scheme`, `kind` (a row of `SCHEMES`, or "fsspec"), `options`, `clock`, and `client`, which is
# the fsspec filesystem to use, or None. `buckets` is there if any have options of their own.
Settings = dict[str, Any]


class BuiltIn(FileSystem):
    """`own_retrier` is the policy that it follows, if it repeats its own failed requests."""

    settings: Settings | None = None
    own_retrier: Retrier | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the backend of an Env, so that no private class is named."""
        if self.settings is None:
            raise TypeError("A FakeEnv's filesystem cannot be pickled: it is in this process alone")
        env = import_whole("tfenv").Env()
        env.register_file_system(self.settings["scheme"], self)
        return operator.methodcaller("get_file_system", self.settings["scheme"]), (env,)
