"""A process's connections to Azure, and the accounts that they reach."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

import aiohttp
import fsspec.asyn
import fsspec.config
from adlfs import AzureBlobFileSystem

from tfenv._checks import whole_number
from tfenv.errors import InvalidArgumentError
from tfenv.fs._clients.activity import Line, new_socket
from tfenv.fs._clients.azure.accounts import PUBLIC_CLOUD, Account, names_an_account, split_host
from tfenv.fs._clients.client import warn_of_idle_options
from tfenv.fs._ops.finalizers import this_thread

_CONNECTIONS = 64
_CLOSING_SECONDS = 1
# Metadata may be one long header or thousands. Older versions of aiohttp do not count them.
_HEADER_LIMITS: dict[str, Any] = {"max_field_size": 1 << 15, "max_headers": 1 << 13}
_IDLE_OPTIONS = ("default_cache_type", "default_fill_cache", "socket_timeout")
_CONTAINER = re.compile(r"\$?[a-z0-9]+(-[a-z0-9]+)*")
_URL_FORMS = "az://container/key or abfs://container@account.dfs.core.windows.net/key"


class Client:
    """What `Requests` sends through.

    If the options name an account, a bucket is a container in it. Otherwise each URL names its
    own account, and a bucket is `container@account`.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options = fsspec.config.apply_config(AzureBlobFileSystem, dict(options))
        warn_of_idle_options("adlfs", options, *_IDLE_OPTIONS)
        self.block_bytes, self.blocks_in_flight, self.server_seconds = (
            None if options.get(name) is None else whole_number(options[name], name, at_least=1)
            for name in ("blocksize", "max_concurrency", "timeout")
        )
        self.loop = fsspec.asyn.get_loop()
        self.tfenv_line = Line(_CONNECTIONS)
        self._session: aiohttp.ClientSession | None = None
        self._accounts: dict[str, Account] = {}
        self._is_for_one_account = names_an_account(options)
        if self._is_for_one_account:
            self._add_account("", options)

    def bucket_named(self, text: str) -> str:
        container, at, host = text.partition("@")
        name, cloud = split_host(host)
        if not _CONTAINER.fullmatch(container) or (at and not name):
            raise InvalidArgumentError(
                f"An Azure URL is {_URL_FORMS}, and a container's name has only lower-case"
                " letters, digits and single hyphens"
            )
        if self._is_for_one_account:
            own = self._accounts[""]
            if name and (name != own.name or (cloud and own.cloud and cloud != own.cloud)):
                raise InvalidArgumentError(
                    f"The URL names the account at {host!r}, but the options are for {own.name!r}"
                    f" at {own.endpoint!r}; give the container options of its own"
                )
            return container
        if not name or cloud not in (None, PUBLIC_CLOUD):
            raise InvalidArgumentError(
                "Name the Azure account in the storage option connection_string or account_name"
                f" (with account_host outside {PUBLIC_CLOUD}), or in the URL, as in"
                f" abfs://container@account.dfs.{PUBLIC_CLOUD}/key"
            )
        if name not in self._accounts:
            self._add_account(name, {**self._options, "account_name": name})
        return f"{container}@{name}"

    def account_of(self, name: str) -> Account:
        if self._is_for_one_account:
            return self._accounts[""]
        bucket = name.partition("/")[0]
        # A file that was opened before a fork has a bucket that this process has not seen.
        if (account := bucket.partition("@")[2]) not in self._accounts:
            self.bucket_named(bucket)
        return self._accounts[account]

    def session(self) -> aiohttp.ClientSession:
        """Return the session. Call this on the loop."""
        if self._session is None or self._session.closed:
            known = inspect.signature(aiohttp.ClientSession).parameters
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_CONNECTIONS, socket_factory=new_socket),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=self._options.get("connection_timeout"),
                    sock_read=self._options.get("read_timeout"),
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept-Encoding", "Content-Type"),
                auto_decompress=False,
                **{name: most for name, most in _HEADER_LIMITS.items() if name in known},
            )
            self._close_at_the_end(self._session)
        return self._session

    def _add_account(self, key: str, options: Mapping[str, Any]) -> None:
        account = Account(options)
        if account.own_credential is not None:
            self._close_at_the_end(account.own_credential)
        self._accounts.setdefault(key, account)

    def _close_at_the_end(self, resource: Any) -> None:
        weakref.finalize(self, functools.partial(_close, resource, self.loop, os.getpid()))


def _close(resource: Any, loop: asyncio.AbstractEventLoop, owner_pid: int) -> None:
    if os.getpid() == owner_pid and loop.is_running():
        closing = asyncio.run_coroutine_threadsafe(resource.close(), loop)
        if not this_thread.holds_up_requests:
            with contextlib.suppress(TimeoutError):
                closing.exception(_CLOSING_SECONDS)
