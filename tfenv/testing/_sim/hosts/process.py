"""Stand-ins for what a host's process has to itself: its machine's name, and files' buffers."""

import builtins
import io
import os
import platform
from collections.abc import Callable
from typing import Any

from tfenv.testing._sim.hosts.machines import Machine
from tfenv.testing._sim.stand_ins.built_ins import for_module

__tracebackhide__ = True


def table(here: Callable[[], Machine | None]) -> dict[object, dict[str, object]]:
    os_uname, platform_uname = os.uname, platform.uname
    platform_uname()  # It keeps its first answer for good, which must not be a host's.

    def uname() -> Any:
        found, host = os_uname(), here()
        return os.uname_result((found[0], host.name, *found[2:])) if host else found

    def uname_of_platform() -> Any:
        found, host = platform_uname(), here()
        if host is None:
            return found
        return type(found)(found.system, host.name, found.release, found.version, found.machine)

    def noting(below: Callable[..., Any]) -> Callable[..., Any]:
        def open_file(*args: Any, **kwargs: Any) -> Any:
            file = below(*args, **kwargs)
            if (host := here()) and isinstance(file, io.IOBase) and file.writable():
                host.own(file)
            return file

        return open_file

    return {
        os: for_module(os, uname=uname),
        platform: for_module(platform, uname=uname_of_platform),
        **{module: for_module(module, open=noting(module.open)) for module in (builtins, io)},
    }
