"""Globs and text files, compared with the standard library's."""

import fnmatch
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfenv import Env, errors
from tfenv.testing import FakeEnv

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PIECES = ["a", "b", ".", "-", "*", "?", "[ab]", "[!a]", "[a-b]", "[]a]", "é", "\n"]


@pytest.mark.slow
@seeded
@given(
    st.sets(st.text("ab.-]é\n", min_size=1, max_size=4).filter(lambda name: name.strip("."))),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=5)
    .map("".join)
    .filter(lambda p: p.strip(".")),
)
def test_names_match_as_in_fnmatch(names, pattern):
    env = FakeEnv()
    for name in names:
        env.write_file(f"/tmp/{name}", b"")
    expected = sorted(f"/tmp/{name}" for name in names if fnmatch.fnmatchcase(name, pattern))
    assert env.get_matching_paths(f"/tmp/{pattern}") == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "*a" * 60 + "*b",
        "**/" * 40 + "absent",
        "d/" + "**/d/" * 15 + "absent",
        "*/../" * 40 + "absent",
        "links/" + "*/" * 35 + "absent",
        "[" * 4000,
        "[[:a" * 2000,
    ],
    ids=range(7),
)
def test_no_pattern_takes_exponential_time(tmp_path, pattern):
    """Each would outlast the suite's time limit many times over if it did."""
    (tmp_path / ("a" * 250)).touch()
    (tmp_path / ("d/" * 60)).mkdir(parents=True)
    (tmp_path / "links").mkdir()
    for name in "xyz":
        (tmp_path / "links" / name).symlink_to(".")
    assert Env().get_matching_paths(f"{tmp_path}/{pattern}*") == []


def test_links_in_patterns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("d/e")
    os.symlink("d", "l")
    os.symlink("nowhere", "broken")
    match = Env().get_matching_paths
    assert match("*/e") == ["d/e", "l/e"]
    assert match("**") == ["broken", "d", "d/e", "l"]
    assert match("broken") == ["broken"]
    assert match("*/../d/*") == ["d/../d/e", "l/../d/e"]


def test_bad_patterns(fake_env):
    for pattern, cause in (("*" * 9000, "at most"), ("[[:nope:]]", "nope")):
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            fake_env.get_matching_paths(pattern)


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text_is_as_the_built_in_open_has_it(tmp_path, encoding, newline):
    rng = random.Random(f"{encoding}{newline}")
    letters = ["a", "é", "😀", "\r", "\n", "\r\n", "\ufeff", "\x85", "\x1a"]
    texts = ["".join(rng.choices(letters, k=length)) for length in (0, 30_000, 7)]

    def use(opener, path):
        for mode, text in zip("xaa", texts, strict=True):
            with opener(path, mode, encoding=encoding, newline=newline) as file:
                seen = [file.write(text), file.mode, file.writable(), file.readable()]
        with opener(path, "rt", encoding=encoding, newline=newline) as file:
            seen += [file.readline(), file.read(5), place := file.tell(), list(file), file.newlines]
            file.seek(place)
            return [*seen, file.read(), file.mode, path.read_bytes()]

    assert use(Env().open, tmp_path / "ours") == use(open, tmp_path / "theirs")


@pytest.mark.parametrize(("mode", "data"), [("w", "text"), ("wb", b"bytes")])
def test_closed_stream_raises_what_both_kinds_of_caller_expect(fake_env, mode, data):
    file = fake_env.open("/tmp/f", mode)
    file.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed") as raised:
        file.write(data)
    assert isinstance(raised.value, ValueError)
