"""The rules of content types, metadata and headers, which are either kept throughout or ignored."""

from __future__ import annotations

import gzip
from collections.abc import Mapping
from typing import TypedDict

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.testing._contract.base import Fixtures, built_in_backend, noise, tree
from tfenv.testing._contract.versions import takes_conditions


class _Given(TypedDict):
    content_type: str
    metadata: Mapping[str, str]


# Every store takes keys like these, and gives them back as they were.
_GIVEN = _Given(content_type="text/x-contract", metadata={"run_id": "7", "made_by": "A b=c, d"})
_HEADERS = {
    "Cache-Control": "public, max-age=60",
    "Content-Disposition": "attachment; filename=\"a b.csv\"; filename*=UTF-8''Zo%C3%AB.csv",
    "Content-Encoding": "gzip",
    "Content-Language": "en-GB",
}
_WRITES = ["plain", "empty", "large", "atomic", "handle", "synced", "w", "x", "a", "conditional"]


class _Checker:
    """Learns what the backend shows of one write's attributes, and expects that of all others."""

    def __init__(self, env: Env, root: str) -> None:
        self._env = env
        backend = built_in_backend(env, root)
        try:
            env.write_file(f"{root}/probe", b"x", **_GIVEN)
        except errors.UnimplementedError:
            assert backend is None
            assert not env.file_exists(f"{root}/probe")
            pytest.skip("open_write takes no options here, as it need not")
        shown = env.file_info(f"{root}/probe")
        env.delete_file(f"{root}/probe")
        owes_both = backend is not None and backend.capabilities.keeps_attributes
        self._owes_headers = owes_both
        self._keeps_type = owes_both or shown.content_type == _GIVEN["content_type"]
        self._keeps_metadata = owes_both or bool(shown.metadata)

    def expect(self, path: str, content_type: str, metadata: Mapping[str, str]) -> None:
        # The metadata is compared whole, so any key of tfenv's own would show.
        info = self._env.file_info(path)
        assert info.metadata == (metadata if self._keeps_metadata else {})
        if self._keeps_type:
            assert info.content_type == content_type

    def expect_headers(self, path: str, headers: Mapping[str, str]) -> None:
        shown = self._env.file_info(path).headers
        assert shown == headers or not (shown or self._owes_headers)


class AttributeRules(Fixtures):
    @pytest.mark.parametrize("way", _WRITES)
    def test_attributes_of_a_write(self, env: Env, root: str, way: str) -> None:
        checker, path = _Checker(env, root), f"{root}/f"
        data = noise({"empty": 0, "large": 17_000_000}.get(way, 10))
        if way in ("w", "x", "a"):
            with env.open(path, way + "b", **_GIVEN) as stream:
                stream.write(data)
        elif way in ("handle", "synced"):
            with env.new_writable_file(path, **_GIVEN) as file:
                file.append(data[:5])
                if way == "synced":
                    file.sync()
                    checker.expect(path, **_GIVEN)
                file.append(data[5:])
        elif way == "conditional":
            if not takes_conditions(env, root):
                pytest.skip("if_version is refused here, as it may be")
            env.write_file(path, b"old", metadata={"old_key": "old"})
            env.write_file(path, data, if_version=env.file_info(path).version, **_GIVEN)
        else:
            env.write_file(path, data, atomic=way == "atomic", **_GIVEN)
        checker.expect(path, **_GIVEN)
        assert tree(env, root) == {"f": data}

    def test_metadata_is_any_text(self, env: Env, root: str) -> None:
        checker = _Checker(env, root)
        values = ["hé日😀", "é" * 100, " padded ", "two\r\nlines", "50%25", "=?utf-8?q?a?=", '"a"']
        given = _Given(
            content_type="text/plain; charset=utf-8",
            metadata={f"key_{number}": value for number, value in enumerate(values)},
        )
        env.write_file(f"{root}/f", b"x", **given)
        checker.expect(f"{root}/f", **given)
        with env.new_appendable_file(f"{root}/f") as file:
            file.append(b"y")
        env.copy_file(f"{root}/f", f"{root}/g", overwrite=False)
        checker.expect(f"{root}/g", **given)

    def test_replacing_drops_the_attributes(self, env: Env, root: str) -> None:
        _Checker(env, root)
        env.write_file(f"{root}/f", b"old", **_GIVEN)
        env.write_file(f"{root}/f", b"new")
        info = env.file_info(f"{root}/f")
        assert info.metadata == {}
        assert info.content_type != _GIVEN["content_type"]

    @pytest.mark.parametrize("way", ["new", "replacing", "exclusive", "progress", "empty", "large"])
    def test_copy_keeps_attributes(self, env: Env, root: str, way: str) -> None:
        checker, data = _Checker(env, root), noise({"empty": 0, "large": 9_000_000}.get(way, 10))
        env.write_file(f"{root}/f", data, **_GIVEN)
        if way == "replacing":
            env.write_file(f"{root}/g", b"", content_type="text/old", metadata={"old_key": "old"})
        progress = (lambda done, total: None) if way in ("progress", "large") else None
        env.copy_file(f"{root}/f", f"{root}/g", overwrite=way != "exclusive", progress=progress)
        checker.expect(f"{root}/g", **_GIVEN)
        assert tree(env, root) == {"f": data, "g": data}

    @pytest.mark.parametrize("overwrite", [True, False])
    def test_rename_keeps_attributes(self, env: Env, root: str, overwrite: bool) -> None:
        checker = _Checker(env, root)
        env.recursively_create_dir(f"{root}/d/e")
        env.write_file(f"{root}/f", b"f", **_GIVEN)
        env.write_file(f"{root}/d/e/g", b"g", content_type="text/other", metadata={"own": "1"})
        env.rename_file(f"{root}/f", f"{root}/d/f", overwrite=overwrite)
        checker.expect(f"{root}/d/f", **_GIVEN)
        env.rename_file(f"{root}/d", f"{root}/moved", overwrite=overwrite)
        checker.expect(f"{root}/moved/f", **_GIVEN)
        checker.expect(f"{root}/moved/e/g", "text/other", {"own": "1"})

    @pytest.mark.parametrize("length", [3, 9_000_000])
    def test_append_keeps_attributes(self, env: Env, root: str, length: int) -> None:
        checker, path = _Checker(env, root), f"{root}/f"
        env.write_file(path, noise(length), **_GIVEN)
        with env.new_appendable_file(path) as file:
            file.append(b"1")
        checker.expect(path, **_GIVEN)
        with env.open(path, "ab", metadata={"run_id": "8", "added": "yes"}) as stream:
            stream.write(b"2")
        metadata = {**_GIVEN["metadata"], "run_id": "8", "added": "yes"}
        checker.expect(path, _GIVEN["content_type"], metadata)
        env.open(path, "ab", content_type="text/other").close()
        checker.expect(path, "text/other", metadata)
        assert env.read_file(path) == noise(length) + b"12"

    @pytest.mark.parametrize("way", ["small", "large", "handle", "w", "w+"])
    def test_headers_are_kept(self, env: Env, root: str, way: str) -> None:
        checker, path = _Checker(env, root), f"{root}/f"
        data = gzip.compress(noise(9_000_000 if way == "large" else 10), 0)
        if way == "handle":
            with env.new_writable_file(path, atomic=True, headers=_HEADERS) as file:
                file.append(data)
        elif way in ("w", "w+"):
            with env.open(path, way + "b", headers=_HEADERS) as stream:
                stream.write(data)
        else:
            env.write_file(path, data, headers={k.lower(): v for k, v in _HEADERS.items()})
        checker.expect_headers(path, _HEADERS)
        assert env.read_file(path) == data
        assert env.read_file(path, offset=3, length=9) == data[3:12]

    def test_headers_last_until_the_file_is_replaced(self, env: Env, root: str) -> None:
        checker, path = _Checker(env, root), f"{root}/h"
        env.write_file(f"{root}/f", b"x", headers=_HEADERS)
        env.copy_file(f"{root}/f", f"{root}/g", overwrite=False)
        env.rename_file(f"{root}/g", path)
        checker.expect_headers(path, _HEADERS)
        for mode, value in [("ab", "no-store"), ("r+b", "no-cache")]:
            env.open(path, mode, headers={"Cache-Control": value}).close()
            checker.expect_headers(path, {**_HEADERS, "Cache-Control": value})
        env.write_file(path, b"new")
        checker.expect_headers(path, {})

    def test_listed_attributes_are_right_or_absent(self, env: Env, root: str) -> None:
        _Checker(env, root)
        with env.open(f"{root}/f", "xb", **_GIVEN) as stream:
            stream.write(b"x")
        (listed,) = env.list_files(root)
        info = env.file_info(listed.path)
        assert listed.content_type in (None, info.content_type)
        assert listed.metadata in ({}, _GIVEN["metadata"])

    def test_wrong_attributes_change_nothing(self, env: Env, root: str) -> None:
        env.write_file(f"{root}/f", b"kept")
        with pytest.raises(errors.InvalidArgumentError, match="content_type"):
            env.write_file(f"{root}/f", b"new", content_type="text/plain\r\nx: y")
        for name, value in [("Cache-Control", "a\r\nx: y"), ("Cache-Control", "a\n"), ("X", "y")]:
            with pytest.raises(errors.InvalidArgumentError, match=name):
                env.write_file(f"{root}/f", b"new", headers={name: value})
        for key in ("", "tfenv-write", "tfenv_write"):
            with pytest.raises(errors.InvalidArgumentError, match="metadata key"):
                env.write_file(f"{root}/f", b"new", metadata={key: "x"})
        assert tree(env, root) == {"f": b"kept"}
