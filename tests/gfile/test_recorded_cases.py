"""Cases recorded from TensorFlow 2.22, on the local disk, the fake one and object stores."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gfile import run_cases
from tests.support.servers import s3_options, unique_name
from tfenv import Env, gfile, use_env

DATA = Path(__file__).with_name("data")


def load(name):
    cases = json.loads((DATA / name).read_text(encoding="utf-8"))
    return [{**case, **case.get("sane", {})} for case in cases]


def is_portable(case):
    """Whether the case needs neither links nor a working directory."""
    has_links = any("symlink" in item for item in case["setup"])
    return not has_links and "/relative" not in case["id"]


def suits_object_stores(case):
    """Whether it is also clear of what differs there: parents, `..`, and when bytes show."""
    call = json.dumps(case["call"])
    differs = ("missing-parent", "below-file", "write-flush", "tell-opens", "dot-segment")
    spelling = ("..", "file://", "pathlib")
    return not any(word in case["id"] for word in differs) and not any(w in call for w in spelling)


PORTABLE = [case for case in load("cases.json") + load("quirks.json") if is_portable(case)]
FOR_OBJECT_STORES = [case for case in PORTABLE if suits_object_stores(case)]


@pytest.mark.parametrize(
    ("arguments", "count"), [(["cases.json"], 187), (["quirks.json", "--sane"], 29)]
)
def test_on_the_local_disk(arguments, count):
    command = [sys.executable, run_cases.__file__, "tfenv.gfile", *arguments]
    done = subprocess.run(command, cwd=DATA, capture_output=True, text=True)
    assert done.stdout == f"{count} passed, 0 failed\n", done.stderr


def check_through(env, root, case, monkeypatch):
    """Run a case with its files made and inspected through `env`."""

    def run_step(handle, path, name, *args, run=run_cases.run_step):
        if name == "on_disk":
            return env.read_file(path) if env.file_exists(path) else None
        return run(handle, path, name, *args)

    def observe(module, case):
        env.recursively_create_dir(root)
        for item in case["setup"]:
            if "dir" in item:
                env.recursively_create_dir(f"{root}/{item['dir']}")
            else:
                path = f"{root}/{item['file']}"
                env.recursively_create_dir(path.rpartition("/")[0])
                data = bytes.fromhex(item["hex"]) if "hex" in item else item["text"].encode()
                env.write_file(path, data)
        run = run_cases.run_steps if "open" in case["call"] else run_cases.call_function
        outcome = run_cases.attempt(functools.partial(run, module, case["call"], root), root)
        tree = {}
        for top, directories, files in env.walk(root):
            tree.update((f"{top}/{name}", None) for name in directories)
            tree.update((f"{top}/{name}", env.read_file(f"{top}/{name}").hex()) for name in files)
        return outcome, {path[len(root) + 1 :]: value for path, value in tree.items()}

    monkeypatch.setattr(run_cases, "run_step", run_step)
    monkeypatch.setattr(run_cases, "observe", observe)
    with use_env(env):
        assert list(run_cases.mismatches(gfile, case)) == []


@pytest.mark.parametrize("case", PORTABLE, ids=lambda case: case["id"])
def test_on_the_fake_disk(fake_env, case, monkeypatch):
    if case["id"] == "exists/unknown-scheme":
        pytest.skip("the fake serves every scheme")
    check_through(fake_env, "/work/root", case, monkeypatch)


@pytest.fixture(scope="module", params=["memory:/", "s3://bucket"])
def store(request):
    if request.param == "memory:/":
        return Env(), request.param
    endpoint = request.getfixturevalue("moto_endpoint")
    return Env(storage_options={"s3": s3_options(endpoint)}), request.param


@pytest.mark.slow
@pytest.mark.parametrize("case", FOR_OBJECT_STORES, ids=lambda case: case["id"])
def test_on_object_stores(store, case, monkeypatch):
    env, root = store[0], f"{store[1]}/{unique_name()}"
    check_through(env, root, case, monkeypatch)
    env.delete_recursively(root)
