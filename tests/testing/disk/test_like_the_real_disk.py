"""The same calls on the real disk and the fake give the same results and the same errors."""

import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.testing.disk.helpers import contents
from tfenv import Env
from tfenv.errors import OpError
from tfenv.testing import FakeEnv

pytestmark = pytest.mark.slow

# Deeper than any path can climb, so that `..` never leaves the test's own folder.
CELLAR = "/1/2/3"
plain = st.lists(st.sampled_from(["a", "b", "f"]), min_size=1, max_size=2).map("/".join)
odd_name = st.sampled_from(["a", "b", "f", ".", "..", "", "a[1]", "é" * 128, "n" * 255, "\ud800"])
odd = st.lists(odd_name, min_size=1, max_size=3).map("/".join)
paths = st.one_of(plain, plain, plain.map("{}/".format), odd)
data = st.binary(max_size=6)
CHANGES = [
    "create_dir",
    "recursively_create_dir",
    "delete_file",
    "delete_dir",
    "delete_recursively",
]
indices = st.integers(0, 7)
likely = st.sampled_from(["f", "a/f"])


def outline(info):
    size = None if info.is_directory else info.length
    return info.path, size, info.version is None, info.content_type, [*info.metadata]


@seed(1)
class BothDisks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.envs = Env(), FakeEnv()
        self.umask = os.umask(0o022)  # The fake behaves as under this mask.
        self.outer = tempfile.mkdtemp()
        self.top = self.outer + CELLAR
        self.writers, self.readers, self.versions = [], [], []
        for env in self.envs:
            env.recursively_create_dir(f"{self.top}/a/b")
            env.get_file_system("file").open_write(f"{self.top}/f", "x", permissions=0o600).close()
            env.write_file(f"{self.top}/f", b"top")
            env.write_file(f"{self.top}/a/f", b"below")

    def teardown(self):
        for pair in self.writers:
            for writer in pair:
                writer.abort()
        shutil.rmtree(self.outer)
        os.umask(self.umask)

    def agree(self, call, subjects=None, view=lambda result: result):
        results, outcomes = [], []
        for subject in subjects or self.envs:
            try:
                results.append(call(subject))
                outcomes.append(view(results[-1]))
            except OpError as error:
                left = error.undeleted_files, error.undeleted_dirs
                outcomes.append((type(error), error.errno, error.message, left))
        assert outcomes[0] == outcomes[1]
        return results

    def at(self, path):
        return f"{self.top}/{path}"

    @rule(path=paths, data=data, atomic=st.booleans())
    def write_file(self, path, data, atomic):
        self.agree(lambda env: env.write_file(self.at(path), data, atomic=atomic))

    @rule(path=paths, data=data, atomic=st.booleans())
    def create_exclusively(self, path, data, atomic):
        def create(env):
            with env.open(self.at(path), "xb", atomic=atomic) as file:
                file.write(data)

        self.agree(create)

    @rule(path=paths, bits=st.sampled_from([0o600, 0o640, 0o755]))
    def create_with_permissions(self, path, bits):
        def create(env):
            env.get_file_system("file").open_write(self.at(path), "x", permissions=bits).close()

        self.agree(create)

    @rule(path=paths, name=st.sampled_from(CHANGES))
    def change(self, path, name):
        self.agree(lambda env: getattr(env, name)(self.at(path)))

    @rule(src=paths, dst=paths, overwrite=st.booleans(), copy=st.booleans())
    def rename_or_copy(self, src, dst, overwrite, copy):
        name = "copy_file" if copy else "rename_file"
        self.agree(lambda env: getattr(env, name)(self.at(src), self.at(dst), overwrite=overwrite))

    # Two random paths seldom name a file and a free place, so most copies above are refused.
    @rule(src=likely, dst=st.sampled_from(["copy", "a/copy", "a/f"]))
    def copy_a_likely_file(self, src, dst):
        self.agree(lambda env: env.copy_file(self.at(src), self.at(dst)))

    @rule(path=paths)
    def look(self, path):
        path = self.at(path)
        for name in ("read_file", "file_exists", "is_directory", "get_children", "sync_dir"):
            self.agree(lambda env: getattr(env, name)(path))  # noqa: B023
        self.agree(lambda env: env.stat(path), view=lambda s: s.is_directory or s.length)
        self.agree(lambda env: bytes(env.map_file(path)))
        self.agree(lambda env: list(env.walk(path)))
        self.agree(lambda env: env.get_matching_paths(path + "/**"))
        self.agree(lambda env: env.file_info(path), view=outline)
        self.agree(lambda env: sorted(map(outline, env.list_files(path))))

    @rule(path=st.one_of(likely, paths))
    def note_version(self, path):
        path = self.at(path)
        infos = self.agree(lambda env: env.file_info(path), view=outline)
        if infos and not infos[0].is_directory:
            self.versions.append((path, self.envs[0].read_file(path), infos))

    @precondition(lambda self: self.versions)
    @rule(index=indices, data=data)
    def write_at_a_noted_version(self, index, data):
        path, content, infos = self.versions[index % len(self.versions)]
        # A version may change while the content does not, and the two disks may differ in that.
        if self.agree(lambda env: env.read_file(path))[:1] == [content]:
            infos = [env.file_info(path) for env in self.envs]
        version_in = dict(zip(self.envs, (info.version for info in infos), strict=True))
        self.agree(lambda env: env.write_file(path, data, if_version=version_in[env]))

    @rule(path=st.one_of(likely, paths), data=data, is_current=st.booleans())
    def write_conditionally(self, path, data, is_current):
        def write(env):
            version = env.file_info(self.at(path)).version if is_current else "made up"
            env.write_file(self.at(path), data, if_version=version, metadata={"is": "ignored"})

        self.agree(write)

    @rule(path=paths)
    def lock_twice(self, path):
        def lock(env):
            with env.lock_file(self.at(path)), env.lock_file(self.at(path), timeout=0):
                pass

        self.agree(lock)

    @rule(path=paths, appends=st.booleans())
    def open_writer(self, path, appends):
        name = "new_appendable_file" if appends else "new_writable_file"
        if pair := self.agree(lambda env: getattr(env, name)(self.at(path)), view=repr):
            self.writers.append(pair)

    @precondition(lambda self: self.writers)
    @rule(index=indices, data=data, then=st.sampled_from(["flush", "sync", "close", "abort"]))
    def use_writer(self, index, data, then):
        pair = self.writers[index % len(self.writers)]
        self.agree(lambda file: (file.append(data), file.tell(), getattr(file, then)()), pair)

    @rule(path=paths)
    def open_reader(self, path):
        if pair := self.agree(lambda env: env.new_random_access_file(self.at(path)), view=repr):
            self.readers.append(pair)

    @invariant()
    def readers_agree(self):
        for pair in self.readers:
            self.agree(lambda file: (file.size(), file.read(0, 99), file.read(2, 3)), pair)

    @invariant()
    def trees_agree(self):
        self.agree(lambda env: contents(env, self.outer))

    @invariant()
    def permissions_agree(self):
        def permissions(env):
            paths = [f"{top}/{name}" for top, _, names in env.walk(self.outer) for name in names]
            return {path: env.get_file_system("file").permissions(path) for path in paths}

        self.agree(permissions)


# Set TFENV_DISK_EXAMPLES for a longer run.
TestBothDisks = BothDisks.TestCase
TestBothDisks.settings = settings(
    max_examples=int(os.environ.get("TFENV_DISK_EXAMPLES", "150")),
    stateful_step_count=30,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
