"""The rules that hold on a read-only backend too."""

from __future__ import annotations

import io
import random

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.testing._contract.base import Fixtures, Put, all_at_once, noise

READERS = ["read_file", "map_file", "new_random_access_file", "open"]


class ReadingRules(Fixtures):
    @pytest.mark.parametrize("length", [0, 1, 70_000, 2_500_000])
    def test_whole_file(self, env: Env, source: str, put: Put, length: int) -> None:
        put("f", noise(length))
        assert env.read_file(f"{source}/f") == noise(length)
        view = env.map_file(f"{source}/f")
        assert view.readonly
        assert bytes(view) == noise(length)
        assert env.stat(f"{source}/f")[::2] == (length, False)
        with env.open(f"{source}/f", "rb") as file:
            assert file.read() == noise(length)

    def test_read_is_short_only_at_the_end(self, env: Env, source: str, put: Put) -> None:
        put("f", b"0123456789")
        with env.new_random_access_file(f"{source}/f") as file:
            assert file.size() == 10
            for offset, n in [(2, 3), (0, 0), (8, 5), (10, 1), (99, 1), (0, 1 << 60), (1 << 70, 1)]:
                assert file.read(offset, n) == b"0123456789"[offset : offset + n]
            with pytest.raises(errors.InvalidArgumentError, match="negative"):
                file.read(-1, 1)
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            file.read(0, 1)

    def test_range_of_a_file(self, env: Env, source: str, put: Put) -> None:
        put("d/f", b"0123456789")
        put("d/empty", b"")
        spans = [(2, 3), (0, 1), (4, 0), (4, None), (8, 5), (10, 1), (99, None), (0, 1 << 70)]
        for offset, length in [*spans, (1 << 70, 1)]:
            data = env.read_file(f"{source}/d/f", offset=offset, length=length)
            assert data == b"0123456789"[offset:][:length]
        assert env.read_file(f"{source}/d/empty", length=5) == b""
        for length in (0, 1):
            with pytest.raises(errors.NotFoundError, match="absent"):
                env.read_file(f"{source}/absent", length=length)
            with pytest.raises(IsADirectoryError):
                env.read_file(f"{source}/d", length=length)
        with pytest.raises(errors.InvalidArgumentError, match="offset"):
            env.read_file(f"{source}/d/f", offset=-1)

    def test_threads_share_a_reader(self, env: Env, source: str, put: Put) -> None:
        data = noise(200_000)
        put("f", data)
        with env.new_random_access_file(f"{source}/f") as file:

            def check(seed: int) -> None:
                for offset in random.Random(seed).sample(range(len(data)), 5):
                    assert file.read(offset, 40_000) == data[offset : offset + 40_000]

            all_at_once(6, check)

    def test_streams_seek_independently(self, env: Env, source: str, put: Put) -> None:
        put("f", b"one\ntwo\nthree")
        with env.open(f"{source}/f", "rb") as first, env.open(f"{source}/f") as second:
            assert first.seek(-5, io.SEEK_END) == 8
            assert second.readline() == "one\n"
            assert first.read() == b"three"
            assert list(second) == ["two\n", "three"]

    @pytest.mark.parametrize("call", [*READERS, "stat", "get_children"])
    def test_missing_path(self, env: Env, source: str, call: str) -> None:
        with pytest.raises(errors.NotFoundError, match="absent") as raised:
            getattr(env, call)(f"{source}/absent")
        assert isinstance(raised.value, FileNotFoundError)
        assert raised.value.filename.endswith("/absent")

    @pytest.mark.parametrize("call", READERS)
    def test_directory_is_not_an_empty_file(
        self, env: Env, source: str, put: Put, call: str
    ) -> None:
        put("d/f", b"x")
        with pytest.raises(errors.FailedPreconditionError) as raised:
            getattr(env, call)(f"{source}/d")
        assert isinstance(raised.value, IsADirectoryError)

    def test_existence(self, env: Env, source: str, put: Put) -> None:
        put("d/f", b"x")
        expected = {"d": (1, 1), "d/": (1, 1), "d/f": (1, 0), "d/f/x": (0, 0), "e": (0, 0)}
        for name, answers in expected.items():
            path = f"{source}/{name}"
            assert (env.file_exists(path), env.is_directory(path)) == answers, name

    def test_listing_is_sorted_and_fresh(self, env: Env, source: str, put: Put) -> None:
        for name in ("b", "a/deep/x", "a.txt", ".hidden"):
            put(name, b"1")
        assert env.get_children(source) == [".hidden", "a", "a.txt", "b"]
        put("c", b"")
        put("b", b"longer")
        assert env.get_children(f"{source}/") == [".hidden", "a", "a.txt", "b", "c"]
        assert env.stat(f"{source}/b").length == 6
        with pytest.raises(NotADirectoryError):
            env.get_children(f"{source}/b")

    def test_walk(self, env: Env, source: str, put: Put) -> None:
        for name in ("top", "a/x", "a/b/y", "c/z"):
            put(name, b"")
        assert list(env.walk(source)) == [
            (source, ["a", "c"], ["top"]),
            (f"{source}/a", ["b"], ["x"]),
            (f"{source}/a/b", [], ["y"]),
            (f"{source}/c", [], ["z"]),
        ]
        seen = []
        for top, directories, _ in env.walk(source):
            seen.append(top)
            directories[:] = [name for name in directories if name != "a"]
        assert seen == [source, f"{source}/c"]

    def test_patterns(self, env: Env, source: str, put: Put) -> None:
        for name in ("a.txt", "b.log", ".c.txt", "d/e.txt", "d/f/g.txt"):
            put(name, b"")
        expected = {
            "*.txt": ".c.txt a.txt",
            "?.*": "a.txt b.log",
            "[!a].*": "b.log",
            "*/*": "d/e.txt d/f",
            "*/": "d/",
            "**/*.txt": ".c.txt a.txt d/e.txt d/f/g.txt",
            "d/**": "d/e.txt d/f d/f/g.txt",
            "d/e.txt": "d/e.txt",
            "absent/*": "",
            "a.txt/*": "",
        }
        for pattern, names in expected.items():
            found = env.get_matching_paths(f"{source}/{pattern}")
            assert found == [f"{source}/{name}" for name in names.split()], pattern

    def test_nul_in_a_name(self, env: Env, source: str, put: Put) -> None:
        put("f", b"kept")
        for call in (env.read_file, env.file_exists, env.delete_file, env.new_writable_file):
            with pytest.raises(errors.InvalidArgumentError, match="NUL"):
                call(f"{source}/f\0.bak")
        assert env.read_file(f"{source}/f") == b"kept"

    def test_read_only_declaration(self, env: Env, source: str, put: Put) -> None:
        put("f", b"old")
        assert env.fs_type(source) == env.fs_info(source).type
        if not env.fs_info(source).is_read_only:
            env.write_file(f"{source}/f", b"new")
            assert env.read_file(f"{source}/f") == b"new"
            return
        for change in (
            lambda path: env.write_file(path, b"new"),
            lambda path: env.write_file(path, b"new", atomic=True),
            lambda path: env.rename_file(path, path + "2"),
            lambda path: env.create_dir(path + "2"),
            env.delete_file,
            env.delete_recursively,
        ):
            with pytest.raises(errors.PermissionDeniedError):
                change(f"{source}/f")
        assert env.read_file(f"{source}/f") == b"old"
