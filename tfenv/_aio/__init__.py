"""`Env.aio`: an Env's calls, for coroutines."""

from tfenv._aio.facade import AsyncEnv

__all__ = ["AsyncEnv"]
