"""The rules of directories and deletion."""

from __future__ import annotations

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.testing._contract.base import Fixtures, Put, tree


class DirectoryRules(Fixtures):
    def test_empty_directory(self, env: Env, root: str) -> None:
        env.create_dir(f"{root}/d")
        assert env.stat(f"{root}/d").is_directory
        assert (env.get_children(root), env.get_children(f"{root}/d")) == (["d"], [])
        env.write_file(f"{root}/d/f", b"")
        env.delete_file(f"{root}/d/f")
        assert env.is_directory(f"{root}/d")
        env.delete_dir(f"{root}/d")
        assert env.get_children(root) == []

    def test_create_dir_on_a_taken_name(self, env: Env, root: str, put: Put) -> None:
        put("d/f", b"kept")
        for name in ("d", "d/f"):
            with pytest.raises(errors.AlreadyExistsError):
                env.create_dir(f"{root}/{name}")
        with pytest.raises(NotADirectoryError):
            env.create_dir(f"{root}/d/f/e")
        assert tree(env, root) == {"d/f": b"kept"}

    def test_recursively_create_dir(self, env: Env, root: str) -> None:
        for _ in range(2):
            env.recursively_create_dir(f"{root}/a//b/c/")
        assert [top for top, _, _ in env.walk(f"{root}/a")] == [
            f"{root}/{name}" for name in ("a", "a/b", "a/b/c")
        ]
        env.write_file(f"{root}/f", b"kept")
        for name in ("f", "f/a/b"):
            with pytest.raises(errors.FailedPreconditionError):
                env.recursively_create_dir(f"{root}/{name}")
        assert tree(env, root) == {"f": b"kept"}

    @pytest.mark.parametrize(
        "call", ["delete_file", "delete_dir", "delete_recursively", "sync_dir"]
    )
    def test_missing_entry(self, env: Env, root: str, call: str) -> None:
        with pytest.raises(errors.NotFoundError, match="absent"):
            getattr(env, call)(f"{root}/absent")

    @pytest.mark.parametrize("call", ["delete_file", "delete_dir", "delete_recursively"])
    def test_missing_ok(self, env: Env, root: str, put: Put, call: str) -> None:
        put("f", b"kept")
        for name in ("absent", "absent/below", "f/below"):
            getattr(env, call)(f"{root}/{name}", missing_ok=True)
        assert tree(env, root) == {"f": b"kept"}

    def test_missing_ok_hides_no_other_error(self, env: Env, root: str, put: Put) -> None:
        put("d/f", b"kept")
        for call, name in [(env.delete_file, "d"), (env.delete_dir, "d"), (env.delete_dir, "d/f")]:
            with pytest.raises(errors.FailedPreconditionError):
                call(f"{root}/{name}", missing_ok=True)
        env.delete_recursively(f"{root}/d", missing_ok=True)
        assert tree(env, root) == {}

    def test_deleting_the_wrong_kind(self, env: Env, root: str, put: Put) -> None:
        put("d/f", b"kept")
        env.create_dir(f"{root}/empty")
        for call, name in [
            (env.delete_file, "d"),
            (env.delete_file, "empty"),
            (env.delete_dir, "d"),
            (env.delete_dir, "d/f"),
        ]:
            with pytest.raises(errors.FailedPreconditionError):
                call(f"{root}/{name}")
        assert env.get_children(root) == ["d", "empty"]
        assert tree(env, root) == {"d/f": b"kept"}

    def test_delete_recursively(self, env: Env, root: str, put: Put) -> None:
        for name in ("b/x", "b/.y", "b/c/d/z", "bc/kept", "b.txt", "file"):
            put(name, b"")
        env.create_dir(f"{root}/b/empty")
        env.delete_recursively(f"{root}/b/")
        env.delete_recursively(f"{root}/file")
        assert env.get_children(root) == ["b.txt", "bc"]
        assert tree(env, root) == {"b.txt": b"", "bc/kept": b""}
