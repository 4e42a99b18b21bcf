"""Odd trees go through every front end, between every two backends, past a rival and faults."""

import contextlib
import errno
import itertools
import os
import random

import pytest

from tests.support.openssh import openssh
from tests.support.places import fill, tree
from tests.support.servers import s3_options, unique_name
from tfenv import Env, errors, use_env
from tfenv.cli import main
from tfenv.testing import FakeEnv

TOPS = ["/tmp", "/mnt", "s3://bucket", "gs://bucket", "az://bucket", "sftp://host", "memory://m"]
NAMES = ["a", "b", "a.b", "d/a", "d/d/a", "d/é [1]*", "e/f"]
ODD_KEYS = ["d//a", "./b", "g//h", "d", "a/x", "e/", "../up"]


def command(*words):
    def run(env, src, dst):
        with use_env(env):
            if main([*words, src, dst]):
                raise errors.UnknownError("The command has failed")

    return run


def through_view(call):
    def run(env, src, dst):
        scheme = src.partition("://")[0] if "://" in src else "file"
        getattr(env.as_fsspec(scheme), call)(src + "/", dst, recursive=True)

    return run


COPIES = {
    "copy_tree": Env.copy_tree,
    "update": lambda env, src, dst: env.copy_tree(src, dst, update=True),
    "mirror": Env.mirror_tree,
    "cp": command("cp", "-r"),
    "view copy": through_view("copy"),
}
MIRRORS = {
    "mirror and delete": lambda env, src, dst: env.mirror_tree(src, dst, delete=True),
    "sync": command("sync", "--delete"),
}
MOVES = {"mv": command("mv"), "view mv": through_view("mv"), "rename": Env.rename_file}
FRONT_ENDS = COPIES | MIRRORS | MOVES


def can_run(front_end, src, dst):
    is_one_filesystem = src.partition("/")[0] == dst.partition("/")[0]
    return is_one_filesystem or not front_end.startswith(("view", "rename"))


def contents(env, top):
    """Return the content of each key or file, even one that no call can name."""
    fs, path = env._files.resolve(top)
    if store := getattr(fs, "store", None):
        prefix = path.partition("://")[2] + "/"
        found = [each for each in store.listing(prefix, recursive=True) if each.length]
        return {each.name[len(prefix) :]: store.read(each, 0, each.length) for each in found}
    return tree(env, top) if env.is_directory(top) else {}


def tidied(files):
    return {
        "/".join(p for p in name.split("/") if p not in ("", ".")): data
        for name, data in files.items()
    }


class Trial:
    """Each version of a file has its own content, and most have the same size."""

    def __init__(self, env, rng, front_end, src, dst):
        self.env, self.rng, self.front_end, self.src, self.dst = env, rng, front_end, src, dst
        self.versions, self.has_rival = [], False
        self.sources = {name: self.new_version() for name in rng.sample(NAMES, rng.randint(1, 5))}
        self.others = {}
        if front_end not in ("mv", "rename"):
            self.others = {name: self.new_version() for name in rng.sample([*NAMES, "z"], 2)}
        fill(env, dst, self.others)
        fill(env, src, self.sources)

    def new_version(self):
        self.versions.append(b"%05d" % len(self.versions) * self.rng.choice([1, 1, 1, 2, 30_000]))
        return self.versions[-1]

    def run(self):
        with contextlib.suppress(errors.OpError):
            FRONT_ENDS[self.front_end](self.env, self.src, self.dst)
            return True
        return False

    def check(self, *, has_returned):
        here, there = contents(self.env, self.src), contents(self.env, self.dst)
        kept = [*here.values(), *there.values()]
        assert [name for name, data in self.sources.items() if data not in kept] == []
        finals = {name: data for name, data in there.items() if ".tfenv-" not in name}
        assert [name for name, data in finals.items() if data not in self.versions] == []
        spared = {
            name: data for name, data in self.others.items() if name not in tidied(self.sources)
        }
        if self.front_end not in MIRRORS:
            assert {name: there.get(name) for name in spared} == spared
        if self.front_end not in MOVES:
            assert here == self.sources
        if has_returned and not self.has_rival:
            expected = (
                self.sources if self.sources.items() <= there.items() else tidied(self.sources)
            )
            assert len(expected) == len(self.sources)
            assert there == expected | ({} if self.front_end in MIRRORS else spared)
            assert self.front_end not in MOVES or here == {}


def trial_on_the_fake(seed, front_end, src, dst):
    env, rng = FakeEnv(seed=seed), random.Random(f"{seed}{front_end}{src}{dst}")
    env.mount("/mnt")
    trial = Trial(env, rng, front_end, f"{src}/src", f"{dst}/dst")
    names = list(trial.sources)
    if "bucket" in src and rng.random() < 0.5:
        for key in rng.sample(ODD_KEYS, 2):
            with contextlib.suppress(errors.InvalidArgumentError):  # Azure has no such keys.
                env.put_object(f"{src}/src/{key}", data := trial.new_version())
                trial.sources[key] = data
    env.advance(rng.choice([0, 0, 0.5, 100]))
    faults, chance = [], rng.choice([0, 0, 0.02, 0.1])
    pause = rng.choice([1, 1e-9])

    def start_faults():
        faults.append(env.faults.add("*", error=None, delay=pause))
        when, error = (
            rng.choice(["before", "partway", "after"]),
            rng.choice([errno.EIO, errno.ETIMEDOUT]),
        )
        if chance:
            faults.append(env.faults.add("*", error=error, probability=chance, when=when))

    def stop_faults():
        while faults:
            faults.pop().remove()

    def rival():
        stop_faults()
        name, data = rng.choice([*names, "new"]), trial.new_version()
        with contextlib.suppress(errors.OpError):
            env.write_file(f"{src}/src/{name}", data, atomic=rng.random() < 0.5)
            trial.sources[name], trial.has_rival = data, True
        start_faults()

    timers = [
        env.schedule_after(pause * rng.randint(1, 90), rival) for _ in range(rng.choice([0, 1, 3]))
    ]
    start_faults()
    has_returned = trial.run()
    for timer in timers:
        timer.cancel()
    stop_faults()
    trial.check(has_returned=has_returned)
    return has_returned, trial.has_rival


@pytest.mark.slow
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_on_the_fake(front_end):
    outcomes = set()
    pairs = [pair for pair in itertools.product(TOPS, TOPS) if can_run(front_end, *pair)]
    for seed, (src, dst) in itertools.product(
        range(int(os.environ.get("SEEDS", 300 // len(pairs)))), pairs
    ):
        try:
            outcomes.add(trial_on_the_fake(seed, front_end, src, dst))
        except AssertionError as error:
            error.add_note(f"trial_on_the_fake({seed}, {front_end!r}, {src!r}, {dst!r})")
            raise
    assert {(True, False), (False, False), (False, True)} <= outcomes


def test_on_minio_openssh_and_a_disk_with_links(minio_endpoint, tmp_path):
    (tmp_path / "sshd").mkdir()
    with openssh(tmp_path / "sshd") as server:
        env = Env(storage_options={"s3": s3_options(minio_endpoint), "sftp": server.options})
        tops = [str(tmp_path), f"sftp://127.0.0.1{tmp_path}", "s3://bucket"]
        for seed, (front_end, src, dst) in enumerate(itertools.product(FRONT_ENDS, tops, tops)):
            if not can_run(front_end, src, dst):
                continue
            rng, name = random.Random(seed), unique_name()
            trial = Trial(env, rng, front_end, f"{src}/{name}/src", f"{dst}/{name}/dst")
            env.recursively_create_dir(f"{dst}/{name}")
            has_link = "bucket" not in src and seed % 2
            if has_link:
                (tmp_path / name / "src/link").symlink_to("..")
            has_returned = trial.run()
            is_moved_whole = front_end in MOVES and src == dst
            assert has_returned or front_end == "update" or has_link, (front_end, src, dst)
            if has_link and has_returned:
                assert is_moved_whole or src == dst == tops[0]
                assert os.readlink(tmp_path / name / "dst/link") == ".."
            trial.check(has_returned=has_returned)
