import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import s3_options, unique_name
from tests.support.tracing import why_tracing_fails
from tfenv import Env

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


@pytest.mark.slow
def test_tour():
    _, folder, local, memory, fresh, expired, *power_cuts = run("tour.py").splitlines()
    assert folder == f"This folder is on {Env().fs_type('.')}"
    assert "5 bytes" in local
    assert not Path(local.split(" deleted ")[1]).exists()
    assert memory.endswith("5 bytes, then deleted memory://tour/hello.txt")
    assert (fresh.split()[-1], expired.split()[-1]) == ("42", "None")
    ending = "Power cuts are left out" if why_tracing_fails() else '.write_text("new")'
    assert any(ending in line for line in power_cuts)


@pytest.mark.slow
def test_dask_shards(moto_endpoint):
    folder = f"s3://bucket/{unique_name()}"
    output = run("dask_shards.py", moto_endpoint, folder)
    assert re.fullmatch(r"8 shards, written by [12] worker processes\n", output)
    env = Env(storage_options={"s3": s3_options(moto_endpoint)})
    lines = [line for path in env.get_matching_paths(f"{folder}/*") for line in env.open(path)]
    assert [json.loads(line)["row"] for line in lines] == list(range(8000))
