"""A mirror of unchanged files beside `rclone sync`, on S3 across 20 ms of round trip."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bench_s3 import distant_server
from benchmarks.bench_trees import fill
from benchmarks.harness import ratio
from tests.support import servers
from tfenv import Env

NAMES = [f"{folder}/{number}" for folder in range(100) for number in range(100)]


def rows():
    if not shutil.which("rclone"):
        print("This row needs rclone on PATH.", file=sys.stderr)
        return
    for near, distant in distant_server():
        keys = {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
        variables = {"PATH": os.environ["PATH"], "AWS_ENDPOINT_URL": distant}
        variables |= keys | servers.OFFLINE_SWITCHES
        remote = f":s3,provider=SeaweedFS,env_auth,endpoint='{distant}':bucket/mirror"
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), NAMES, os.urandom(1000))
            Env(storage_options={"s3": servers.s3_options(near)}).mirror_tree(
                folder, "s3://bucket/mirror"
            )

            def run(*command, variables=variables):
                return lambda: subprocess.run(
                    command, env=variables, check=True, capture_output=True
                )

            yield ratio(
                "`pytfenv sync --delete` of 10,000 unchanged files",
                run(
                    sys.executable, "-m", "tfenv", "sync", "--delete", folder, "s3://bucket/mirror"
                ),
                "`rclone sync`",
                run("rclone", "--config", "/dev/null", "sync", folder, remote),
                at_most=1.0,
                rounds=3,
            )
