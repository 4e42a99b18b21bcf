"""The rules of versions, and of writes that depend on one."""

from __future__ import annotations

import contextlib

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.testing._contract.base import Fixtures, Put, all_at_once, built_in_backend, noise, tree


def _owes_conditions(env: Env, root: str) -> bool:
    backend, promises = built_in_backend(env, root), env.fs_info(root)
    if backend is None:
        return False
    if backend.capabilities.stages_writes:
        return backend.capabilities.checks_versions
    return promises.has_locks and promises.atomic_rename


def _version(env: Env, path: str) -> str | None:
    return env.file_info(path).version


def _replaces(env: Env, path: str, data: bytes, version: str | None) -> bool:
    try:
        env.write_file(path, data, if_version=version)
    except errors.AbortedError:
        return False
    return True


def takes_conditions(env: Env, root: str) -> bool:
    """Try a conditional write. Where it is refused, check that this is allowed and harmless."""
    path, before = f"{root}/probe", env.get_children(root)
    env.write_file(path, b"old")
    try:
        env.write_file(path, b"new", if_version=_version(env, path))
    except errors.UnimplementedError:
        assert not _owes_conditions(env, root)
        with pytest.raises(errors.UnimplementedError):
            env.write_file(path, b"new", if_version="made up")
        is_taken = False
    else:
        is_taken = True
    assert env.read_file(path) == (b"new" if is_taken else b"old")
    env.delete_file(path)
    assert env.get_children(root) == before
    return is_taken


def _conditional_file(env: Env, root: str, data: bytes) -> str:
    if not takes_conditions(env, root):
        pytest.skip("if_version is refused here, as it may be")
    env.write_file(f"{root}/f", data)
    return f"{root}/f"


class VersionRules(Fixtures):
    def test_reading_keeps_the_version(self, env: Env, source: str, put: Put) -> None:
        put("f", b"data")
        version = _version(env, f"{source}/f")
        assert version is None or (isinstance(version, str) and version)
        env.read_file(f"{source}/f")
        put("neighbour", b"other")
        assert _version(env, f"{source}/f") == version

    def test_other_content_has_another_version(self, env: Env, root: str) -> None:
        path, other, versions = f"{root}/f", f"{root}/other", []
        for number, way in enumerate(["plain", "atomic", "copy_file", "rename_file"] * 2):
            if way.endswith("_file"):
                env.write_file(other, b"%d" % number)
                getattr(env, way)(other, path)
            else:
                env.write_file(path, b"%d" % number, atomic=way == "atomic")
            versions.append(_version(env, path))
        with env.new_appendable_file(path) as file:
            file.append(b"+")
        versions.append(_version(env, path))
        if _owes_conditions(env, root) or any(versions):
            assert len({*versions} - {None}) == len(versions)

    def test_conditional_write_is_made_or_refused(self, env: Env, root: str) -> None:
        takes_conditions(env, root)
        env.write_file(f"{root}/f", b"kept")
        with pytest.raises(errors.UnimplementedError, match="None"):
            env.write_file(f"{root}/f", b"new", if_version=None)
        assert tree(env, root) == {"f": b"kept"}

    def test_conditional_write_where_nothing_is_written(
        self, env: Env, source: str, put: Put
    ) -> None:
        put("f", b"kept")
        refusal = (
            errors.PermissionDeniedError
            if env.fs_info(source).is_read_only
            else errors.AbortedError
        )
        with pytest.raises((refusal, errors.UnimplementedError)):
            env.write_file(f"{source}/f", b"new", if_version="made up")
        assert tree(env, source) == {"f": b"kept"}

    @pytest.mark.parametrize("length", [0, 3, 9_000_000])
    def test_conditional_write(self, env: Env, root: str, length: int) -> None:
        path = _conditional_file(env, root, b"old")
        stale = _version(env, path)
        assert _replaces(env, path, noise(length), stale)
        current = _version(env, path)
        for wrong in (stale, "", "*", "x\r\ny: z"):
            with pytest.raises(errors.AbortedError) as raised:
                env.write_file(path, bytes(length + 1), if_version=wrong)
            assert raised.value.filename == path
        assert tree(env, root) == {"f": noise(length)}
        assert _replaces(env, path, b"last", current)
        assert tree(env, root) == {"f": b"last"}

    def test_conditional_write_sees_other_changes(self, env: Env, root: str) -> None:
        path = _conditional_file(env, root, b"one")
        version = _version(env, path)
        env.write_file(path, b"two")
        assert not _replaces(env, path, b"mine", version)
        assert tree(env, root) == {"f": b"two"}
        version = _version(env, path)
        env.delete_file(path)
        assert not _replaces(env, path, b"mine", version)
        assert not _replaces(env, f"{root}/absent/f", b"mine", version)
        assert env.get_children(root) == []
        env.create_dir(path)
        with pytest.raises(IsADirectoryError):
            env.write_file(path, b"mine", if_version=version)

    def test_conditional_write_at_a_listed_version(self, env: Env, root: str) -> None:
        path = _conditional_file(env, root, b"old")
        (listed,) = env.list_files(root)
        if listed.version is None and not _owes_conditions(env, root):
            pytest.skip("listings give no versions")
        assert _replaces(env, path, b"new", listed.version)
        assert tree(env, root) == {"f": b"new"}

    def test_racing_conditional_writes(self, env: Env, root: str) -> None:
        path = _conditional_file(env, root, b"old")
        version = _version(env, path)
        winners = all_at_once(8, lambda number: _replaces(env, path, b"%d" % number, version))
        assert winners.count(True) == 1
        assert tree(env, root) == {"f": b"%d" % winners.index(True)}

    def test_conditional_writes_lose_no_update(self, env: Env, root: str) -> None:
        path = _conditional_file(env, root, b"")

        def add(number: int) -> None:
            for _ in range(100):
                with contextlib.suppress(errors.AbortedError):
                    version = _version(env, path)
                    env.write_file(path, env.read_file(path) + bytes([number]), if_version=version)
                    return

        all_at_once(5, add)
        assert sorted(env.read_file(path)) == [0, 1, 2, 3, 4]
