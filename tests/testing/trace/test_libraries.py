"""Other people's storage libraries get the verdicts that their own manuals give."""

import contextlib
import dbm.dumb
import os
import sqlite3

import pytest

from tests.support.tracing import failures, sync
from tfenv.testing import record

pytestmark = pytest.mark.parametrize("model", ["posix", "linux"])
ROWS = 3


def connect(folder):
    return contextlib.closing(sqlite3.connect(folder / "db", isolation_level=None))


def record_sqlite(folder, journal, synchronous):
    with connect(folder) as db:
        db.execute(f"pragma journal_mode={journal}")
        db.execute("create table log (n integer primary key, body blob)")
        db.execute("create table total (n)")
        db.execute("insert into total values (0)")
    with record(folder) as run, connect(folder) as db:
        db.execute(f"pragma synchronous={synchronous}")
        for n in range(1, ROWS + 1):
            db.execute("begin")
            db.execute("insert into log values (?, ?)", (n, bytes([n]) * 3000))
            db.execute("update total set n = ?", (n,))
            db.execute("commit")
            run.mark(n)
    return run


def consistent_rows(folder):
    """Return the number of rows, or -1 if the database is damaged."""
    # This is no `assert`: under `CI=true`, pytest takes minutes to diff the damaged rows.
    with connect(folder) as db:
        if db.execute("pragma integrity_check").fetchall() != [("ok",)]:
            return -1
        [(total,)] = db.execute("select n from total")
        rows = db.execute("select n, body from log").fetchall()
    return total if rows == [(n, bytes([n]) * 3000) for n in range(1, total + 1)] else -1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("journal", "synchronous", "is_consistent", "keeps_commits"),
    [
        ("delete", "extra", True, True),
        ("wal", "full", True, True),
        ("delete", "full", True, False),
        ("wal", "normal", True, False),
        ("delete", "off", False, False),
    ],
)
def test_sqlite(folder, journal, synchronous, is_consistent, keeps_commits, model):
    run = record_sqlite(folder, journal, synchronous)
    broken = failures(run, lambda path, marks: consistent_rows(path) >= 0, 500, model)
    lost = failures(run, lambda path, marks: consistent_rows(path) >= len(marks), 500, model)
    assert (not broken, not lost) == (is_consistent, keeps_commits), (broken + lost)[:1]
    if lost:
        assert 'db.execute("commit")' in lost[0]
    if (journal, synchronous) == ("delete", "full"):
        assert f"Because the directory {str(folder)!r} was" in lost[0]
        assert f"lost the deletion of {str(folder / 'db-journal')!r}" in lost[0]


@pytest.mark.parametrize(("syncs", "writemap"), [(True, False), (True, True), (False, False)])
def test_lmdb(folder, syncs, writemap, model):
    lmdb = pytest.importorskip("lmdb")
    options = {"writemap": writemap, "map_size": 1 << 18}
    lmdb.open(str(folder), **options).close()
    with record(folder) as run, lmdb.open(str(folder), sync=syncs, **options) as db:
        for n in range(1, ROWS + 1):
            with db.begin(write=True) as transaction:
                transaction.put(b"%d" % n, bytes([n]) * 100)
            run.mark(n)

    def is_old_or_new(path, marks):
        with lmdb.open(str(path)) as db, db.begin() as transaction:
            rows = list(transaction.cursor())
        expected = [(b"%d" % n, bytes([n]) * 100) for n in range(1, len(rows) + 1)]
        return rows == expected and len(rows) >= len(marks)

    if syncs:
        assert not failures(run, is_old_or_new, 500, model)
    else:  # LMDB would crash the process on the worst of these, so only the plainest is opened.
        states = run.crash_states(model=model)
        state = next(s for s in states if s.marks and "data.mdb' was never synced" in str(s))
        assert not is_old_or_new(state.path, state.marks)


def test_atomicwrites(folder, model):
    atomicwrites = pytest.importorskip("atomicwrites")
    (folder / "f").write_text("0" * 5000)
    with record(folder) as run:
        for n in 1, 2:
            with atomicwrites.atomic_write(folder / "f", overwrite=True) as file:
                file.write(str(n) * 5000)
            run.mark(n)

    def is_old_or_new(path, marks):
        return (path / "f").read_text() in (str(len(marks)) * 5000, str(len(marks) + 1) * 5000)

    assert not failures(run, is_old_or_new, model=model)
    assert run.exhaustive


def test_tinydb(folder, model):
    tinydb = pytest.importorskip("tinydb")
    with tinydb.TinyDB(folder / "db.json") as db:
        db.insert({"n": 0})
    with record(folder) as run, tinydb.TinyDB(folder / "db.json") as db:
        db.insert({"n": 1})

    def has_earlier_data(path, marks):
        with tinydb.TinyDB(path / "db.json") as db:
            return db.all()[0] == {"n": 0}

    [report, *_] = failures(run, has_earlier_data, model=model)
    assert "tore the" in report
    assert 'db.insert({"n": 1})' in report


def test_dbm_dumb(folder, model):
    with dbm.dumb.open(str(folder / "db")) as db:
        db["earlier"] = "data"
    with record(folder) as run, dbm.dumb.open(str(folder / "db")) as db:
        db["later"] = "data"

    def has_earlier_data(path, marks):
        with dbm.dumb.open(str(path / "db")) as db:
            return db["earlier"] == b"data"

    assert any("db.dir" in report for report in failures(run, has_earlier_data, 300, model))


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [True, False])
def test_parquet_and_replace(folder, syncs, model):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame({"n": [0]}).to_parquet(folder / "table")
    with record(folder) as run:
        pandas.DataFrame({"n": [0, 1]}).to_parquet(folder / "new")
        if syncs:
            sync(folder / "new")
        os.replace(folder / "new", folder / "table")
    failed = failures(
        run, lambda path, _: pandas.read_parquet(path / "table").n[0] == 0, 150, model
    )
    assert bool(failed) != syncs
    cause = f"the file {str(folder / 'new')!r} was never synced"
    assert any(cause in each and '.to_parquet(folder / "new")' in each for each in failed) != syncs


def test_safetensors_does_not_sync(folder, model):
    numpy, safetensors = pytest.importorskip("numpy"), pytest.importorskip("safetensors.numpy")
    with record(folder) as run:
        safetensors.save_file({"w": numpy.ones(3000)}, folder / "model")
        run.mark("saved")

    def has_the_model(path, marks):
        return not marks or safetensors.load_file(path / "model")["w"].sum() == 3000

    assert any(
        "safetensors.save_file(" in report for report in failures(run, has_the_model, 200, model)
    )
