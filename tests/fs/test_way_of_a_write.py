"""What a caller asks of a write arrives, or is refused, and the way down is short."""

import dataclasses
import errno
import os
import sys

import pytest

import tfenv
from tests.support.servers import s3_options, unique_name
from tests.support.wrappers import Optionless, watching, wrap
from tfenv import Env, errors
from tfenv.fs import Capabilities, FileSystem, ForwardingFileSystem, RetryingFileSystem

URL = "s3://bucket/f"


class Lowering(ForwardingFileSystem):
    def open_write(self, path, mode, *, permissions=None, options=None):
        return super().open_write(path, mode.lower(), permissions=permissions, options=options)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_wrapper_that_rebuilds_the_mode_drops_nothing(fake_env, atomic):
    wrap(fake_env, "s3", Lowering)
    fake_env.write_file(URL, b"1", atomic=atomic, content_type="text/csv", metadata={"a": "b"})
    info = fake_env.file_info(URL)
    assert (info.content_type, info.metadata) == ("text/csv", {"a": "b"})
    with pytest.raises(errors.AbortedError):
        fake_env.write_file(URL, b"2", if_version="another")


def test_a_wrapper_reads_and_changes_the_options(fake_env):
    class Tagging(ForwardingFileSystem):
        def open_write(self, path, mode, *, permissions=None, options=None):
            assert (type(mode), options.content_type) == (str, "text/csv")
            options = dataclasses.replace(options, metadata={"team": "x"})
            return super().open_write(path, mode, permissions=permissions, options=options)

    wrap(fake_env, "s3", Tagging)
    fake_env.write_file(URL, b"1", content_type="text/csv")
    assert fake_env.file_info(URL).metadata == {"team": "x"}


@pytest.mark.parametrize("outer", [[], [RetryingFileSystem], [Lowering]])
@pytest.mark.parametrize("asked", ["content_type", "metadata", "if_version"])
def test_a_wrapper_with_no_options_refuses_before_it_writes(fake_env, asked, outer):
    fake_env.write_file(URL, b"old")
    values = {"content_type": "a/b", "metadata": {"a": "b"}}
    value = values.get(asked, fake_env.file_info(URL).version)
    wrap(fake_env, "s3", Optionless, *outer)
    with pytest.raises(errors.UnimplementedError, match=f"Optionless.*{asked}.*options=None"):
        fake_env.write_file(URL, b"new", **{asked: value})
    assert fake_env.read_file(URL) == b"old"


def test_keywords_count_only_if_they_are_passed_on(fake_env):
    class Swallowing(ForwardingFileSystem):
        def open_write(self, path, mode, **more):
            return super().open_write(path, mode, permissions=more.get("permissions"))

    wrap(fake_env, "s3", watching)
    fake_env.write_file(URL, b"", content_type="a/b")
    wrap(fake_env, "s3", Swallowing)
    with pytest.raises(errors.UnimplementedError, match="options=None"):
        fake_env.write_file(URL, b"", if_version="another")
    assert fake_env.file_info(URL).content_type == "a/b"


def test_the_old_way_to_state_staging_is_refused():
    with pytest.raises(TypeError, match="capabilities"):
        type("Old", (type("Mixin", (), {"stages_writes": bool}), FileSystem), {})


def test_a_wrapper_has_the_capabilities_of_its_backend(fake_env):
    assert Lowering(fake_env.get_file_system("file")).capabilities == Capabilities()
    assert all(Lowering(fake_env.get_file_system("s3")).capabilities)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
def test_a_reset_at_close_is_repeated_on_the_fake(fake_env, mode, when):
    wrap(fake_env, "s3", RetryingFileSystem)
    fault = fake_env.faults.add("close", URL, error=errno.ECONNRESET, when=when, nth=1)
    with fake_env.open(URL, mode) as file:
        file.write(b"once")
    assert (fake_env.read_file(URL), fault.hits) == (b"once", 1)


def test_a_small_atomic_write_to_s3_is_at_most_12_frames_deep(moto_endpoint):
    env, top = Env(storage_options={"s3": s3_options(moto_endpoint)}), "s3://bucket"
    env.write_file(f"{top}/{unique_name()}/warm", b"data", atomic=True)
    ours, deepest = os.path.dirname(tfenv.__file__), []

    def note(frame, event, argument):
        stack = []
        while event == "call" and frame:
            stack += [frame.f_code.co_qualname] * frame.f_code.co_filename.startswith(ours)
            frame = frame.f_back
        deepest[:] = max(deepest, stack, key=len)

    sys.setprofile(note)
    try:
        env.write_file(f"{top}/{unique_name()}/f", b"data", atomic=True)
    finally:
        sys.setprofile(None)
    assert 5 < len(deepest) <= 12, "\n".join(deepest)
