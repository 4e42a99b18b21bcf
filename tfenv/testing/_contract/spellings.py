"""The rules of a final slash, and of paths with empty or `.` segments."""

from __future__ import annotations

import contextlib

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.fs._objects import ObjectFileSystem
from tfenv.testing._contract.base import Fixtures, Put, built_in_backend, tree


class SpellingRules(Fixtures):
    def test_final_slash_names_the_directory(self, env: Env, root: str, put: Put) -> None:
        put("d/e/f", b"x")
        put("dd", b"kept")
        assert [info.path for info in env.list_files(f"{root}/d/")] == [f"{root}/d/e/f"]
        env.delete_recursively(f"{root}/d/")
        assert env.get_children(root) == ["dd"]

    def test_final_slash_never_names_a_file(self, env: Env, root: str, put: Put) -> None:
        put("f", b"kept")
        path = f"{root}/f/"
        if not isinstance(built_in_backend(env, root), ObjectFileSystem):
            with contextlib.suppress(errors.FailedPreconditionError, errors.NotFoundError):
                env.read_file(path)
                pytest.skip("the backend or its server ignores a final slash, as it may")
        assert not env.file_exists(path)
        for call in (
            env.file_info,
            env.read_file,
            env.delete_file,
            lambda path: list(env.list_files(path)),
            lambda path: env.write_file(path, b"new"),
            lambda path: env.write_file(path, b"new", atomic=True),
            lambda path: env.copy_file(path, f"{root}/g"),
            lambda path: env.rename_file(path, f"{root}/g"),
        ):
            with pytest.raises((errors.FailedPreconditionError, errors.NotFoundError)):
                call(path)
        assert tree(env, root) == {"f": b"kept"}

    @pytest.mark.parametrize("slash", ["//", "/./"], ids=["doubled", "dot"])
    def test_untidy_path_means_the_tidy_one(
        self, env: Env, root: str, put: Put, slash: str
    ) -> None:
        put("d/e/f", b"old")
        directory, path = f"{root}/d{slash}e", f"{root}/d{slash}e/f"
        if not env.file_exists(path) and not built_in_backend(env, root):
            pytest.skip("the backend takes such a path as it is spelled, as it may")
        assert env.read_file(path) == b"old"
        info = env.file_info(path)
        assert (info.path, info.version) == (path, env.file_info(f"{root}/d/e/f").version)
        assert [info.path for info in env.list_files(directory)] == [path]
        env.write_file(path, b"new")
        env.write_file(f"{root}/d{slash}g", b"made")
        assert tree(env, root) == {"d/e/f": b"new", "d/g": b"made"}
        # A store refuses these, since a key of that very spelling may have just been deleted.
        left = tree(env, root)
        with contextlib.suppress(errors.InvalidArgumentError):
            env.delete_file(f"{root}/d{slash}g")
            del left["d/g"]
        with contextlib.suppress(errors.InvalidArgumentError):
            env.delete_recursively(directory)
            del left["d/e/f"]
        assert tree(env, root) == left
