"""A seeded state machine that drives `Env.open` and the built-in `open` side by side."""

import io
import random

import pytest

from tests.support.places import IN_PLACE, on

pytestmark = pytest.mark.slow

PLAIN, PLUS = ["r", "w", "a", "x"], ["r+", "w+", "a+", "x+"]
KINDS = (FileNotFoundError, FileExistsError, io.UnsupportedOperation, UnicodeError, OSError)


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except (OSError, ValueError) as error:
        return next((kind for kind in KINDS if isinstance(error, kind)), ValueError)


def read_into(file, size):
    buffer = bytearray(size)
    return file.readinto(buffer), buffer


def binary_step(rng):
    size = rng.choice([0, 1, 3, 20, 20, 5_000, 70_000])
    data = bytes(rng.choices(b"ab\n", k=20)) * (size // 20) + b"xyz"[: size % 20]
    offset, whence = rng.randint(-5, 40) * rng.choice([1, 1, 2_000]), rng.randrange(3)
    return rng.choice(
        [
            lambda file: file.write(data),
            lambda file: file.write(memoryview(data)),
            lambda file: file.writelines([data, b"\n"]),
            lambda file: file.read(size),
            lambda file: file.read(),
            lambda file: read_into(file, size),
            lambda file: file.readline(),
            lambda file: file.readline(size),
            lambda file: file.seek(offset, whence),
            lambda file: file.seek(size),
            lambda file: file.truncate(offset),
            lambda file: file.truncate(),
        ]
    )


def text_step(rng, marks):
    text, size = "".join(rng.choices("aé\n\r", k=rng.randrange(9))), rng.randrange(6)
    mark = rng.choice(marks)
    return rng.choice(
        [
            lambda file: file.write(text),
            lambda file: file.read(size),
            lambda file: file.read(),
            lambda file: file.readline(),
            lambda file: file.seek(mark),
            lambda file: file.seek(0, io.SEEK_END),
            lambda file: file.truncate(mark),
        ]
    )


def compare(env, path, real, modes, rng):
    mode = rng.choice(modes) + rng.choice(["", "b", "b"])
    options = {} if "b" in mode else {"errors": "replace", "newline": rng.choice([None, ""])}
    ours_only = {"buffering": rng.choice([-1, -1, 7, 0 if "b" in mode else 1])}
    if mode[0] in "wx" or mode.startswith("r+"):
        ours_only["atomic"] = rng.random() < 0.3
    # The built-in's buffer has quirks of its own, such as reading what was truncated away.
    unbuffered = outcome(open, real, mode.strip("b") + "b", buffering=0)
    ours = outcome(env.open, path, mode, **options, **ours_only)
    if isinstance(unbuffered, type):
        assert ours == unbuffered
        return
    theirs = unbuffered
    if options:
        theirs = io.TextIOWrapper(unbuffered, "utf-8", write_through=True, **options)
    with ours, theirs:
        for ask in ("readable", "writable", "seekable"):
            assert getattr(ours, ask)() == getattr(theirs, ask)()
        marks = [0]
        for number in range(25):
            step = text_step(rng, marks) if options else binary_step(rng)
            assert outcome(step, ours) == outcome(step, theirs), (mode, number)
            if rng.random() < 0.5:
                mark = ours.tell()
                assert mark == theirs.tell(), (mode, number)
                marks += [mark] * (mark < 1 << 32)
    assert env.read_file(path) == real.read_bytes()
    for file in (ours, theirs):
        with pytest.raises(ValueError, match="closed"):
            file.tell()


def run(place, tmp_path, modes, seeds):
    env, root = place
    for seed in range(seeds):
        rng = random.Random(seed)
        for _ in range(6):
            compare(env, f"{root}/{seed}", tmp_path / f"real-{seed}", modes, rng)


@on(*IN_PLACE)
def test_every_mode_where_files_are_written_in_place(place, tmp_path):
    run(place, tmp_path, PLAIN + PLUS, 15 if place[1].startswith("sftp://127") else 150)


@on("fake-s3", "memory", "s3", "gcs", "azure")
def test_plus_modes_on_a_store(place, tmp_path, request):
    is_quick = request.node.callspec.id in ("fake-s3", "memory")
    run(place, tmp_path, PLUS, 100 if is_quick else 8)
