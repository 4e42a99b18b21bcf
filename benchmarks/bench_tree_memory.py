"""The peak memory of a whole process that runs one `mirror_tree`. It needs 35 GB of disk."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row
from tests.support import servers

COPY = """
import json, sys, tfenv
env = tfenv.Env(storage_options={"s3": json.loads(sys.argv[3])})
env.mirror_tree(*sys.argv[1:3], delete=True, progress=lambda done, total: None)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def peak(name, src, dst, options):
    kibibytes = subprocess.check_output([sys.executable, "-c", COPY, src, dst, json.dumps(options)])
    return Row(f"`mirror_tree` memory: {name}", int(kibibytes) / 1024, "MiB", at_most=200)


def measure(label, count, size, endpoint):
    options, url = servers.s3_options(endpoint), f"s3://bucket/{count}"
    with tempfile.TemporaryDirectory() as folder:
        src, dst = Path(folder, "src"), Path(folder, "dst")
        for number in range(count):
            (directory := src / str(number // 1000)).mkdir(parents=True, exist_ok=True)
            with (directory / f"part-{number:08}.bin").open("wb") as file:
                file.truncate(size)
        yield peak(f"{label}, local", src, dst, options)
        shutil.rmtree(dst)
        yield peak(f"{label}, up to S3", src, url, options)
        yield peak(f"{label}, the same again", src, url, options)
        yield peak(f"{label}, down from S3", url, dst, options)


def rows():
    if not shutil.which("weed"):
        print("These rows need SeaweedFS (weed) on PATH.", file=sys.stderr)
        return
    os.environ.update(servers.OFFLINE_SWITCHES)
    with servers.seaweedfs() as endpoint:
        yield from measure("10 files of 1 GiB", 10, 1 << 30, endpoint)
        yield from measure("100,000 files", 100_000, 100, endpoint)
