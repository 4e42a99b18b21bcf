"""SFTP beside OpenSSH's `sftp`, on an OpenSSH server that is 20 ms of round trip away.

Each side connects afresh for each piece of work, as the command must.
"""

import filecmp
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Row, ratio, seconds, show_seconds
from tests.support.openssh import openssh, program
from tests.support.servers import slow_link
from tfenv import Env

NAMES = [f"{folder}/{number}" for folder in range(20) for number in range(50)]


def sftp(options, command):
    flags = f"""-q -F none -b - -P {options["port"]} -i {options["key_filename"]}
        -oUserKnownHostsFile={options["known_hosts"]} -oIdentityAgent=none -oUpdateHostKeys=no
        -oKexAlgorithms=curve25519-sha256"""
    words = [program("sftp"), *flags.split(), "127.0.0.1"]
    subprocess.run(words, input=command.encode(), check=True, capture_output=True)


def large_files(options, folder):
    src, dst = folder / "large", folder / "copy"
    src.write_bytes(os.urandom(128 << 20))
    for way, ends in {"put": (src, f"sftp://{dst}"), "get": (f"sftp://{src}", dst)}.items():
        yield ratio(
            f"SFTP `copy_file` of 128 MiB, {'up' if way == 'put' else 'down'}",
            lambda ends=ends: Env(storage_options={"sftp": options}).copy_file(*ends),
            f"sftp {way}",
            lambda way=way: sftp(options, f"{way} {src} {dst}"),
            at_most=1.5,
            rounds=3,
            before=lambda: dst.unlink(missing_ok=True),
        )
        assert filecmp.cmp(src, dst, shallow=False)


def small_files(options, folder):
    src, dst = folder / "tree", folder / "ours"
    for name in NAMES:
        (src / name).parent.mkdir(parents=True, exist_ok=True)
        (src / name).write_bytes(os.urandom(1000))
    # The command spends over a minute waiting for replies, so it runs once, both ways together.
    with ThreadPoolExecutor() as pool:
        commands = [f"{way} -r {src} {folder}/{way}" for way in ("put", "get")]
        peers = list(pool.map(lambda each: seconds(lambda: sftp(options, each)), commands))
    ways = {"put": (src, f"sftp://{dst}"), "get": (f"sftp://{src}", dst)}
    for (way, ends), peer in zip(ways.items(), peers, strict=True):
        ours = seconds(lambda ends=ends: Env(storage_options={"sftp": options}).copy_tree(*ends))
        assert filecmp.cmpfiles(src, dst, NAMES, shallow=False)[0] == NAMES
        shutil.rmtree(dst)
        name = f"SFTP `copy_tree` of 1,000 small files, {'up' if way == 'put' else 'down'}"
        detail = f"{show_seconds(ours)} against {show_seconds(peer)}"
        yield Row(name, ours / peer, f"x sftp {way} -r", detail, at_most=0.25)


def rows(parts=(large_files, small_files)):
    with (
        tempfile.TemporaryDirectory() as name,
        openssh(Path(name)) as server,
        slow_link(f"127.0.0.1:{server.options['port']}", round_trip=0.02) as address,
    ):
        options = {**server.options, "port": int(address.rpartition(":")[2]), "ssh_config": None}
        for part in parts:
            yield from part(options, Path(name))
