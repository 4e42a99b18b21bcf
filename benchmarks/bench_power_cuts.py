"""Recording a real folder, restoring its states, and states of large files on the fake."""

import contextlib
import json
import multiprocessing
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Row, ratio, seconds
from tfenv import Env
from tfenv.testing import FakeEnv, each_fault, record

MIB = 1 << 20


def start_and_end(folder):
    def once():
        with record(folder):
            (folder / "f").write_text("x")

    taken = [seconds(once) for _ in range(21)]
    detail = "with one small write in the block"
    return Row("start and end a recording", statistics.median(taken) * 1000, "ms", detail, 100)


def restored_rate(folder):
    for number in range(5):
        (folder / f"other-{number}").write_bytes(bytes(2000))
    with record(folder) as run:
        for step in range(10):
            (folder / "new").write_text(json.dumps({"step": step}))
            os.replace(folder / "new", folder / "state")
            run.mark(step)

    def rate_of_one_pass():
        began, checking, states = time.perf_counter(), 0, 0
        for state in run.crash_states(3000):
            copy, restored = state.path, time.perf_counter()
            for path in copy.iterdir():
                path.read_bytes()
            checking, states = checking + time.perf_counter() - restored, states + 1
        return states / (time.perf_counter() - began - checking)

    rate = statistics.median(rate_of_one_pass() for _ in range(3))
    detail = "7 files, all made anew since the check reads them; its time is left out"
    return Row("restored states of a small folder", rate, "a second", detail, at_least=1000)


def checkpoint(folder, piece):
    """Save 100 MiB over an older 100 MiB, and read the checkpoint in each of 100 states."""
    (folder / "model").write_bytes(os.urandom(100 * MIB))
    weights, began, copies = os.urandom(100 * MIB), time.perf_counter(), 0
    with record(folder) as run:
        with open(folder / "new", "wb", buffering=0) as file:
            for at in range(0, len(weights), piece):
                file.write(memoryview(weights)[at : at + piece])
        os.replace(folder / "new", folder / "model")
    for state in run.crash_states(100):
        with open(state.path / "model", "rb") as file:
            while file.read(1 << 16):
                pass
        copies = max(copies, sum(path.stat().st_blocks * 512 for path in state.path.iterdir()))
    return time.perf_counter() - began, peak_mib() + copies / MIB


def large_files_on_the_fake(count):
    env = FakeEnv()
    with env.record() as run:
        for number in range(count):
            env.write_file(f"/tmp/{number}", os.urandom(10 * MIB))
    began = time.perf_counter()
    states = sum(1 for _ in run.crash_states(300))
    return states / (time.perf_counter() - began), peak_mib()


def peak_mib():
    """`ru_maxrss` would start from the size of the process that forked this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def small_writes(folder):
    with open(folder / "log", "wb", buffering=0) as log:
        for _ in range(5000):
            log.write(bytes(100))


def large_writes(folder):
    with open(folder / "big", "wb", buffering=0) as file:
        for _ in range(20):
            file.write(bytes(MIB))


def commits(folder):
    with contextlib.closing(sqlite3.connect(folder / "db", isolation_level=None)) as db:
        db.execute("create table t (n)")
        for number in range(200):
            db.execute("insert into t values (?)", (number,))


def slowdown(name, work, folder):
    def recorded():
        with record(folder):
            work(folder)

    def empty():
        for path in folder.iterdir():
            path.unlink()

    return ratio(
        f"recording {name}", recorded, "no recording", lambda: work(folder), before=empty, rounds=5
    )


def trial_rate(name, trials, at_least):
    def rate_of_one_loop():
        began = time.perf_counter()
        return sum(1 for _ in trials()) / (time.perf_counter() - began)

    rate = statistics.median(rate_of_one_loop() for _ in range(9))
    detail = "an atomic write, with the untouched run"
    return Row(f"trials of a small save, {name}", rate, "a second", detail, at_least=at_least)


def trials_on_the_fake():
    (fake := FakeEnv()).write_file("/tmp/f", b"old")

    def save(env):
        env.write_file("/tmp/f", b"new", atomic=True)

    return trial_rate("on the fake", lambda: fake.each_fault(save), 1000)


def trials_on_a_folder(folder):
    def save(path):
        Env.default().write_file(path / "f", b"new", atomic=True)

    save(folder)
    return trial_rate("on a folder", lambda: each_fault(folder, save), 10)


def two_jobs(folder):
    def powercut(jobs):
        command = [sys.executable, "-m", "tfenv", "powercut", folder, "--jobs", jobs, "--limit=30"]
        command += ["--check", "sleep 0.1", "--", "sh", "-c", "echo one > a; echo two > b"]
        return lambda: subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    name = "`powercut --jobs 2`, 30 checks of 0.1 s"
    return ratio(name, powercut("2"), "one job", powercut("1"), at_most=0.65, rounds=3)


def rows():
    for count, files in (1, "one file"), (5, "five files"):
        rate, peak = in_new_process(large_files_on_the_fake, count)
        yield Row(f"fake crash states, {files} of 10 MiB", rate, "a second", at_least=300)
    yield Row("memory for those five files' states", peak, "MiB", "300 states", at_most=143)
    yield trials_on_the_fake()
    if not shutil.which("strace"):
        print("Recordings of real folders are left out: strace is not installed", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as top:

        def folder():
            return Path(tempfile.mkdtemp(dir=top))

        yield start_and_end(folder())
        yield restored_rate(folder())
        yield trials_on_a_folder(folder())
        yield two_jobs(folder())
        for piece, how in (100 * MIB, "one write"), (8192, "8 KiB writes"):
            taken, peak = in_new_process(checkpoint, folder(), piece)
            name = f"100 states of a 100 MiB checkpoint, in {how}"
            yield Row(name, taken, "s", "with the recording", at_most=30)
            yield Row("memory for that", peak, "MiB", "with the program's and the copy", 1024)
        yield slowdown("200 SQLite commits", commits, folder())
        yield slowdown("5,000 writes of 100 bytes", small_writes, folder())
        yield slowdown("20 writes of 1 MiB", large_writes, folder())
