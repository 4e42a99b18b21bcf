"""The log's reader, on the forms that strace writes and on damaged ones."""

import os
import random
import tempfile

import pytest

from tests.support.tracing import tree
from tests.testing.trace.workloads import RandomCalls
from tfenv import errors
from tfenv.testing import record
from tfenv.testing._trace import log, session

SEEDS = int(os.environ.get("TFENV_RECORDINGS", "30"))


def escaped(data):
    return "".join(f"\\x{byte:02x}" for byte in data)


def read(*lines):
    with tempfile.TemporaryFile() as file:
        file.write("".join(f"{task}  1.000002 {rest}\n" for task, rest in lines).encode())
        file.flush()
        return [(call, [text.read() for text in call.texts]) for call in log.read_calls(file)]


def test_a_split_call_is_joined_and_knows_what_it_overlaps():
    [(sync, _), (write, texts)] = read(
        (1, f'write(3<{escaped(b"/f")}>, "{escaped(b"a")}", 1 <unfinished ...>'),
        (2, "fsync(3) = -1 EIO (Input/output error)"),
        (1, "<... write resumed>)    = 1"),
    )
    assert (write.task, write.began, write.ended, write.result, texts) == (1, 1, 3, 1, [b"a"])
    assert (sync.result, sync.time, sync.overlapping) == (-1, 1_000_002_000, (write,))


def test_a_call_that_never_returns_holds_up_no_other():
    calls = read(
        (1, "close(3 <unfinished ...>"),
        (2, "close(4 <detached ...>"),
        (3, "sync() = 0"),
        (1, "+++ killed by SIGKILL +++"),
        (4, "read(0x3, 0x1, 0x1) = ? ERESTARTSYS (To be restarted if SA_RESTART is set)"),
    )
    assert [(call.name, call.result) for call, _ in calls] == [("sync", 0), ("read", None)]


def test_a_string_may_span_many_pieces():
    data = random.Random(0).randbytes(700_001)
    [(_, texts)] = read((1, f'writev(1, ["{escaped(data)}", "", "{escaped(data[:9])}"...]) = 9'))
    assert texts == [data, b"", data[:9]]


@pytest.mark.parametrize("rest", ["<... read resumed>) = 1", "write(1, ", "secret", 'a(") = 1'])
def test_a_damaged_line_is_named_but_not_shown(rest):
    with pytest.raises(errors.DataLossError, match=r"^Line 2 of strace's log is damaged") as caught:
        read((1, "sync() = 0"), (1, rest))
    assert rest not in str(caught.value)


def damage(lines, chance):
    for _ in range(chance.choice([1, 1, 5])):
        one, other = sorted(chance.choices(range(len(lines) // 2, len(lines)), k=2))
        at, way = chance.randrange(len(lines[one])), chance.randrange(6)
        if way == 0:
            lines[one], lines[other] = lines[other], lines[one]
        elif way == 1:
            lines[one:other] = chance.sample(lines[one:other], other - one)
        elif way == 2:
            lines[one] = lines[one][:at] + chance.choice([b" ", b"\n"])
        elif way == 3:
            lines[one] = lines[one][:at] + lines[one][at + chance.randint(1, 9) :] or b"\n"
        elif way == 4:
            del lines[one]
        else:
            lines.insert(other, lines[one])
    return lines


@pytest.mark.filterwarnings("ignore:This recording saw no change")
def test_cut_and_shuffled_lines_give_an_error_or_still_the_real_folder(folder, monkeypatch):
    def read_damaged(file):
        file.seek(0)
        lines = damage(file.readlines(), random.Random(seed))
        file.seek(0), file.truncate(), file.writelines(lines), file.flush()
        return log.read_calls(file)

    monkeypatch.setattr(session, "read_calls", read_damaged)
    refused = set()
    for seed in range(SEEDS):
        (top := folder / str(seed)).mkdir()
        monkeypatch.chdir(top)
        calls = RandomCalls(top, seed)
        try:
            with record(top) as run:
                calls.run(300)
        except errors.OpError:
            refused.add(seed)
        else:
            *_, last_cut = run.crash_states(limit=2)
            assert tree(last_cut.path).keys() == tree(top).keys(), seed
        finally:
            calls.close()
    assert 0 < len(refused) < SEEDS
