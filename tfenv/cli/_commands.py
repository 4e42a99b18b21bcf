"""What each command does. Each prints its results and returns the exit status."""

import dataclasses
from argparse import Namespace
from datetime import UTC, datetime

from tfenv.cli._output import FAILED, OK, print_error, print_json, print_line, print_table
from tfenv.clock import NANOS_PER_SECOND
from tfenv.env import Env
from tfenv.errors import OpError, redact
from tfenv.fs import fs_type_from_magic


def run_fstype(env: Env, arguments: Namespace) -> int:
    status, described = OK, []
    for path in arguments.paths:
        try:
            info = env.fs_info(path, missing_ok=arguments.missing_ok)
        except OpError as error:
            print_error(error.message)
            status = FAILED
            continue
        if arguments.json:
            described.append({"path": redact(path), **dataclasses.asdict(info)})
        else:
            print_line(info.type)
        if arguments.require_local and info.is_network is not False:
            verdict = "is a network filesystem" if info.is_network else "may not be local"
            print_error(f"{redact(path)!r} is on {info.type}, which {verdict}")
            status = FAILED
    if arguments.json:
        print_json(described)
    return status


def run_magic(env: Env, arguments: Namespace) -> int:
    print_line(fs_type_from_magic(arguments.number))
    return OK


def run_mounts(env: Env, arguments: Namespace) -> int:
    mounts = env.mounts()
    if arguments.json:
        print_json([dataclasses.asdict(mount) for mount in mounts])
        return OK
    rows = [["MOUNT POINT", "TYPE", "NETWORK", "ACCESS", "SOURCE"]]
    for mount in mounts:
        network = {True: "yes", False: "no", None: "unknown"}[mount.is_network]
        access = "ro" if mount.is_read_only else "rw"
        rows.append([mount.mount_point or "-", mount.type, network, access, mount.source or "-"])
    print_table(rows)
    return OK


def run_info(env: Env, arguments: Namespace) -> int:
    now_nanos, monotonic = env.now_nanos(), env.monotonic()
    now = datetime.fromtimestamp(now_nanos // NANOS_PER_SECOND, UTC).isoformat()
    cpus, memory, schemes = env.cpu_count(), env.memory_limit(), env.registered_schemes()
    folders = [{"path": path, "type": env.fs_type(path)} for path in env.local_temp_directories()]
    if arguments.json:
        times = {"now": now, "now_nanos": now_nanos, "monotonic": monotonic}
        limits = {"cpu_count": cpus, "memory_limit": memory}
        print_json({**times, **limits, "temp_directories": folders, "schemes": schemes})
        return OK
    rows = [
        ["Clock", f"{now} (monotonic {monotonic:.3f} s)"],
        ["CPUs", str(cpus)],
        ["Memory", "unknown" if memory is None else _in_units(memory)],
        ["Temporary", ", ".join("{path} ({type})".format(**each) for each in folders) or "none"],
        ["Schemes", " ".join(schemes)],
    ]
    print_table(rows)
    return OK


def _in_units(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
