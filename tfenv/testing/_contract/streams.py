"""The rules of `Env.open`."""

from __future__ import annotations

import csv
import gc
import io
import pickle
import zipfile
from typing import Any

import pytest

from tfenv import errors
from tfenv.env import Env
from tfenv.testing._contract.base import Fixtures, Put, tree

TEXT = "é one\r\ntwo\rthree\n\u2028last"


class StreamRules(Fixtures):
    @pytest.mark.parametrize("newline", [None, "", "\r\n"], ids=repr)
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_text_as_python_has_it(self, env: Env, root: str, encoding: str, newline: str) -> None:
        expected = io.BytesIO()
        for mode in "wa":
            with env.open(f"{root}/f", mode, encoding=encoding, newline=newline) as file:
                file.write(TEXT)
            reference = io.TextIOWrapper(expected, encoding, newline=newline)
            reference.write(TEXT)
            reference.detach()
        assert env.read_file(f"{root}/f") == expected.getvalue()
        expected.seek(0)
        with env.open(f"{root}/f", encoding=encoding, newline=newline) as file:
            assert list(file) == list(io.TextIOWrapper(expected, encoding, newline=newline))

    @pytest.mark.parametrize("mode", ["w", "wb"])
    def test_only_close_publishes_a_stream(self, env: Env, root: str, put: Put, mode: str) -> None:
        put("f", b"old")

        def begin() -> Any:
            file = env.open(f"{root}/f", mode, atomic=True)
            file.write(b"new" if "b" in mode else "new")
            file.flush()
            return file

        with pytest.raises(KeyError), begin():
            raise KeyError
        with begin() as file:
            file.abort()
        assert file.closed
        with pytest.warns(ResourceWarning, match="discarded"):
            begin()
            gc.collect()
        assert tree(env, root) == {"f": b"old"}
        begin().close()
        assert tree(env, root) == {"f": b"new"}

    def test_bad_arguments_change_nothing(self, env: Env, root: str, put: Put) -> None:
        put("f", b"kept")
        bad: list[dict[str, Any]] = [
            {"mode": "rw"},
            {"mode": "w++"},
            {"mode": "w", "errors": "no-such-handler"},
            {"mode": "w", "buffering": 0},
            {"mode": "a+", "atomic": True},
            {"mode": "wbt"},
            {"mode": "w", "encoding": "no-such-encoding"},
            {"mode": "w", "newline": "x"},
            {"mode": "a", "atomic": True},
        ]
        for arguments in bad:
            with pytest.raises(errors.InvalidArgumentError):
                env.open(f"{root}/f", **arguments)
        assert tree(env, root) == {"f": b"kept"}

    def test_pickle_csv_and_zipfile(self, env: Env, root: str) -> None:
        rows = [["a", "line\r\nbreak"], ["é", ""]]
        with env.open(f"{root}/p", "wb") as file:
            pickle.dump(rows, file)
        with env.open(f"{root}/p", "rb") as file:
            assert pickle.load(file) == rows
        with env.open(f"{root}/c", "w", newline="") as text:
            csv.writer(text).writerows(rows)
        with env.open(f"{root}/c", newline="") as text:
            assert list(csv.reader(text)) == rows
        with env.open(f"{root}/z", "wb", atomic=True) as file, zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr("one", b"1" * 1000)
            zipped.writestr("two", b"2" * 1000, zipfile.ZIP_DEFLATED)
        with env.open(f"{root}/z", "rb") as file, zipfile.ZipFile(file) as zipped:
            assert (zipped.read("two"), zipped.read("one")) == (b"2" * 1000, b"1" * 1000)

    @pytest.mark.parametrize("atomic", [False, True])
    def test_plus_modes_seek_and_truncate(self, env: Env, root: str, atomic: bool) -> None:
        with env.open(f"{root}/f", "x+b", atomic=atomic) as file:
            file.write(b"0123456789")
            file.seek(12)
            file.write(b"end")
            file.seek(-7, io.SEEK_END)
            assert file.read(5) == b"89\0\0e"
        with env.open(f"{root}/f", "r+b", atomic=atomic) as file:
            assert file.read(2) == b"01"
            file.write(b"ab")
            file.truncate(6)
        with env.open(f"{root}/f", "a+") as text:
            text.seek(0)
            text.write("!")
            text.seek(0)
            assert text.read() == "01ab45!"
        assert tree(env, root) == {"f": b"01ab45!"}
        with pytest.raises(errors.NotFoundError):
            env.open(f"{root}/missing", "r+", atomic=atomic)
        with pytest.raises(errors.AlreadyExistsError):
            env.open(f"{root}/f", "x+", atomic=atomic).close()
        env.open(f"{root}/f", "w+", atomic=atomic).close()
        assert tree(env, root) == {"f": b""}

    def test_a_plain_writer_seeks_or_fails_for_good(self, env: Env, root: str, put: Put) -> None:
        put("f", b"old")
        file = env.open(f"{root}/f", "wb", atomic=True)
        file.write(b"....body")
        if file.seekable():
            file.seek(0)
            file.write(b"head")
            file.close()
            assert tree(env, root) == {"f": b"headbody"}
            return
        for call in (lambda: file.seek(0), lambda: file.write(b"head"), file.close):
            with pytest.raises(errors.UnimplementedError, match=r"w\+b"):
                call()
        assert tree(env, root) == {"f": b"old"}

    def test_numpy(self, env: Env, root: str) -> None:
        numpy = pytest.importorskip("numpy")
        matrix = numpy.arange(60_000).reshape(200, 300).T
        with env.open(f"{root}/one", "wb") as file:
            numpy.save(file, matrix)
        with env.open(f"{root}/many", "wb") as file:
            numpy.savez(file, matrix=matrix)
        with env.open(f"{root}/one", "rb") as one, env.open(f"{root}/many", "rb") as many:
            assert numpy.array_equal(numpy.load(one), matrix)
            assert numpy.array_equal(numpy.load(many)["matrix"], matrix)
