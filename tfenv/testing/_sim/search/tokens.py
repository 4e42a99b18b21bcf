"""A failing run as a string that is safe on a command line."""

import base64
import json
import zlib
from typing import NamedTuple

from tfenv.errors import InvalidArgumentError
from tfenv.testing._sim.core.settings import Settings
from tfenv.testing._sim.search.policies import PolicySpec, make_policy

_PREFIX = "v2."
_MAX_LENGTH = 10_000


class Plan(NamedTuple):
    """All that decides a run, apart from its body."""

    seed: int
    spec: PolicySpec
    settings: Settings


class Token(NamedTuple):
    plan: Plan
    fingerprint: int  # A replay is faithful if its steps and failure give this checksum.
    exploration_id: int  # Under pytest, only the exploration with this id replays the token.

    def encode(self) -> str:
        packed = zlib.compress(json.dumps(self, separators=(",", ":")).encode())
        return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def decode(text: str) -> Token:
    try:
        if not text.startswith(_PREFIX) or len(text) > _MAX_LENGTH:
            raise ValueError
        packed = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
        (seed, spec, settings), *rest = json.loads(zlib.decompress(packed))
        token = Token(Plan(seed, spec, Settings(*settings)), *rest)
        make_policy(token.plan.spec)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, zlib.error):
        raise InvalidArgumentError(
            f"not a replay token, or one that was cut short: {text!r:.80}"
        ) from None
    return token
