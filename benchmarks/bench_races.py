"""Five reported races, in the releases that had them and in those that mended them.

pip installs each release, and frontrun, into a temporary folder.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Row

# Each package has the release with the race, the mended one, and the report on GitHub.
RELEASES = {
    "sqlparse": ("0.4.4", "0.5.0", "andialbrecht/sqlparse#730"),
    "paho-mqtt": ("1.3.1", "1.4.0", "eclipse-paho/paho.mqtt.python#236"),
    "pyparsing": ("3.2.3", "3.2.4", "pyparsing/pyparsing#604"),
    "jmespath": ("1.0.1", "1.1.0", "jmespath/jmespath.py#334"),
    "ua-parser": ("0.16.0", "0.16.1", "ua-parser/uap-python#132"),
}
SEEDS = range(5)


def install(parent, requirement):
    folder = Path(parent, requirement, "site-packages")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, requirement]
    subprocess.run(command, check=True, capture_output=True)
    return str(folder)


def search(tool, name, folders, seed=0):
    command = [sys.executable, "-m", "benchmarks.real_races", tool, name, str(seed)]
    if tool == "frontrun":
        command[:0] = [sys.executable, os.path.join(folders[-1], "bin", "frontrun")]
    output = subprocess.check_output(
        command,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
        cwd=Path(__file__).parents[1],
    )
    return json.loads(output.splitlines()[-1])


def words(result):
    verdict = "fails at run" if result["found"] else "passes"
    return f"{verdict} {result['runs']:g} in {result['seconds']:.2g} s"


def row(parent, frontrun, name):
    old, new, report = RELEASES[name]
    racy, mended = (install(parent, f"{name}=={version}") for version in (old, new))
    results = [search("tfenv", name, [racy], seed) for seed in SEEDS]
    runs, seconds = (statistics.median(r[k] for r in results) for k in ("runs", "seconds"))
    details = [
        f"{report}: {sum(r['found'] for r in results)} of {len(SEEDS)} seeds find it",
        f"{seconds:.2g} s with shrinking",
        f"{new} {words(search('tfenv', name, [mended]))}",
        f"frontrun: {old} {words(search('frontrun', name, [racy, frontrun]))}",
        f"{new} {words(search('frontrun', name, [mended, frontrun]))}",
    ]
    return Row(f"races: {name} {old}", runs, "runs to find", "; ".join(details))


def rows():
    # A search runs one thread at a time, so each core takes a package.
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(os.cpu_count()) as pool:
        frontrun = install(parent, "frontrun==0.7.0")
        yield from pool.map(functools.partial(row, parent, frontrun), RELEASES)
