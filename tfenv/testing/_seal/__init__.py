"""While a `FakeEnv` is the default Env, other clients reach its buckets and no real store."""

from tfenv.testing._seal.blocks import (
    fenced,
    sealed,
    serving,
    steer_again,
    undo_what_mocks_restored,
)

__all__ = ["fenced", "sealed", "serving", "steer_again", "undo_what_mocks_restored"]
