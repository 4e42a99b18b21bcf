"""The hosts' names and addresses. The real resolver is only ever given numbers."""

from __future__ import annotations

import ipaddress
import itertools
import os
import re
import socket
import zlib
from collections.abc import Callable
from typing import Any

from tfenv.errors import AlreadyExistsError, InvalidArgumentError
from tfenv.testing._sim.hosts.links import Links
from tfenv.testing._sim.hosts.machines import LOCALHOST, Machine

__tracebackhide__ = True

STORES = ("s3", "gs", "az")
_LABEL = r"[a-z0-9]([-_a-z0-9]{0,61}[a-z0-9])?"
# A last label that is a number would make the name an address.
_NAME = re.compile(rf"(?=.{{1,253}}$)({_LABEL}\.)*(?!(\d+|0x[0-9a-f]+)$){_LABEL}")
_Original = Callable[..., Any]


def _numbers(text: str | bytes, explain: Callable[[], str] = str) -> str:
    try:
        return str(ipaddress.ip_address(os.fsdecode(text)))
    except ValueError:
        raise socket.gaierror(socket.EAI_NONAME, f"Name or service not known{explain()}") from None


class Names:
    """`tester` is the machine of the threads that are on no host."""

    def __init__(self, links: Links, here: Callable[[], Machine | None]) -> None:
        self._by_address, self._here = links.by_address, here
        self.tester = self._by_address["127.64.0.1"] = Machine("the test", "127.64.0.1")
        self.stores = {name: Machine(name, "") for name in STORES}
        self.hosts: dict[str, Machine] = {}

    def add(self, name: str) -> Machine:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidArgumentError(
                "A host's name is small letters, digits, hyphens and dots, as in 'db-1', and not"
                f" {name!r}"
            )
        if name in (*STORES, "localhost"):
            meaning = "a store" if name in STORES else "each host itself"
            raise InvalidArgumentError(f"A host cannot be named {name!r}, which means {meaning}")
        if name in self.hosts:
            raise AlreadyExistsError(f"There is a host named {name!r} already")
        # The address follows from the name, since libraries keep it from one block to the next.
        numbers = itertools.count(zlib.crc32(name.encode()))
        tried = (f"127.{65 + (n >> 16) % 63}.{n >> 8 & 255}.{1 + n % 254}" for n in numbers)
        address = next(each for each in tried if each not in self._by_address)
        machine = self.hosts[name] = self._by_address[address] = Machine(name, address)
        return machine

    def address_of(self, name: str | bytes) -> str:
        """Return the numbers for a name, or the numbers that were given."""
        text = os.fsdecode(bytes(name) if isinstance(name, bytearray) else name)
        if (key := text.lower().removesuffix(".")) in self.hosts:
            return self.hosts[key].address
        if key in ("", "<broadcast>"):
            return "255.255.255.255" if key else "0.0.0.0"
        if key == "localhost" or (not self._here() and text == socket.gethostname()):
            return LOCALHOST
        return _numbers(text, lambda: f": {self.no_such_host(text)}")

    def no_such_host(self, name: object) -> str:
        return f"no host is named {name!r}; the hosts are {', '.join(self.hosts) or 'none'}"

    def _name_of(self, address: str) -> str | None:
        machine = self._by_address.get(address)
        if machine and machine is not self.tester:
            return machine.name
        return "localhost" if address in (LOCALHOST, "::1") else None

    # Each of these methods answers for the function of the same name.

    def gethostname(self, original: _Original) -> Any:
        return host.name if (host := self._here()) else original()

    def gethostbyname(self, original: _Original, name: str) -> str:
        return self.address_of(name)

    def gethostbyname_ex(self, original: _Original, name: str) -> Any:
        address = self.address_of(name)
        return self._name_of(address) or address, [], [address]

    def gethostbyaddr(self, original: _Original, name: str) -> Any:
        if found := self._name_of(address := self.address_of(name)):
            return found, [], [address]
        raise socket.herror(1, "Unknown host")

    def getnameinfo(self, original: _Original, address: Any, flags: int) -> Any:
        numbers, service = original(address, flags & ~socket.NI_NAMEREQD | socket.NI_NUMERICHOST)
        name = None if flags & socket.NI_NUMERICHOST else self._name_of(numbers)
        if name is None and flags & socket.NI_NAMEREQD:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return name or numbers, service

    def getaddrinfo(
        self,
        original: _Original,
        host: Any,
        port: Any,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        if host is None and self._here():
            family = family or socket.AF_INET
        elif host is not None:
            host = _numbers(host) if flags & socket.AI_NUMERICHOST else self.address_of(host)
        # The real machine's interfaces must not decide which addresses a host has.
        flags = flags & ~socket.AI_ADDRCONFIG | socket.AI_NUMERICHOST
        found = original(host, port, family, type, proto, flags)
        return [(*each[:3], each[3] and (self._name_of(host) or host), each[4]) for each in found]
