"""Print every benchmark's row: `python -m benchmarks [AREA...]`."""

import argparse
import platform
import subprocess
import sys
from pathlib import Path


def main() -> None:
    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(known))
    areas = parser.parse_args().areas or known
    if unknown := set(areas) - set(known):
        parser.error(f"unknown area: {', '.join(sorted(unknown))}")
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}\n")
    print("| Measure | Result | Target | Detail |\n|---|---|---|---|", flush=True)
    for area in areas:
        # An area's leftover threads and objects would slow the next, so each has a new process.
        code = f"from benchmarks.harness import print_rows; print_rows({area!r})"
        subprocess.run([sys.executable, "-c", code], check=True)


main()
