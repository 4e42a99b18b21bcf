"""The log's reader, on the forms that strace writes and on damaged ones."""

import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tracing import contents, libc, tree, trees
from tests.testing.trace.workloads import RandomCalls
from tfenv import errors
from tfenv.testing import record
from tfenv.testing._trace import log, session

SEEDS = int(os.environ.get("TFENV_RECORDINGS", "12"))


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
    results = [(call.name, call.result) for call, _ in calls]
    assert results == [("sync", 0), ("close", None), ("read", None)]


@pytest.mark.slow
def test_a_string_may_span_many_pieces():
    data = random.Random(0).randbytes(700_001)
    [(_, texts)] = read((1, f'writev(1, ["{escaped(data)}", "", "{escaped(data[:9])}"...]) = 9'))
    assert texts == [data, b"", data[:9]]


@pytest.mark.parametrize("rest", ["<... read resumed>) = 1", "write(1, ", "secret", 'a(") = 1'])
def test_a_damaged_line_is_named_but_not_shown(rest):
    with pytest.raises(errors.DataLossError, match=r"^Line 2 of strace's log is damaged") as caught:
        read((1, "sync() = 0"), (1, rest))
    assert rest not in str(caught.value)


def test_a_call_is_kept_though_its_process_is_killed_before_strace_sees_it_end():
    [(rename, texts), _] = read(
        (1, f'rename("{escaped(b"a")}", "{escaped(b"b")}" <unfinished ...>'),
        (1, "+++ killed by SIGKILL +++"),
        (2, "fsync(3) = 0"),
    )
    assert (rename.name, rename.result, texts) == ("rename", None, [b"a", b"b"])


def rewrite_log(monkeypatch, change):
    def read_changed(file):
        file.seek(0)
        lines = change(unsplit(file.readlines()))
        file.seek(0), file.truncate(), file.writelines(lines), file.flush()
        return log.read_calls(file)

    monkeypatch.setattr(session, "read_calls", read_changed)


def last_line_of(lines, call):
    name, place = f" {call}(".encode(), escaped(b"/data").encode()
    return max(number for number, line in enumerate(lines) if name in line and place in line)


def unsplit(lines):
    """Mend the calls that strace split because a library's idle thread made one meanwhile."""
    begun, whole = {}, []
    for line in lines:
        task = line.split()[0]
        if line.endswith(b" <unfinished ...>\n"):
            begun[task] = line.removesuffix(b" <unfinished ...>\n")
        elif b" resumed>" in line:
            whole.append(begun.pop(task) + line.partition(b" resumed>")[2])
        else:
            whole.append(line)
    return whole


def stretched(lines, call, start, end):
    """Have a call begin before line `start` and end after line `end`, as if in another thread."""
    own = last_line_of(lines, call)
    task, time, rest = lines[own].split(maxsplit=2)
    beginning, ending = rest.rsplit(b")", 1)
    first = b" ".join([task, time, beginning, b"<unfinished ...>\n"])
    last = b" ".join([task, time, b"<... %s resumed>)" % call.encode() + ending])
    between = [line for line in lines[start : end + 1] if line.split()[0] != task]
    return [*lines[:start], first, *between, last, *lines[end + 1 :]]


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("call", ["fsync", "syncfs"])
@pytest.mark.parametrize("change", ["pwrite64", "mkdirat"])
def test_a_sync_covers_only_what_ended_before_it_began(
    folder, monkeypatch, in_thread, change, call
):
    (folder / "f").write_bytes(b"..")
    is_write = change == "pwrite64"
    target = os.open(folder / "f", os.O_RDWR) if is_write else os.open(folder, os.O_RDONLY)
    rewrite_log(
        monkeypatch,
        lambda lines: stretched(
            lines, call, last_line_of(lines, change), last_line_of(lines, call)
        ),
    )
    with record(folder) as run:
        for offset in 0, 1:
            if is_write:
                in_thread(os.pwrite, target, b"x", offset)
            else:
                in_thread(lambda name: os.mkdir(name, dir_fd=target), str(offset))
        getattr(libc, call)(target)
        run.mark(1)
    os.close(target)
    found = {each["f"] if is_write else "".join(sorted(each)) for each in trees(run, marks=(1,))}
    assert found == ({b"x.", b"xx"} if is_write else {"0f", "01f"})


def test_a_call_that_ended_later_may_have_acted_first(folder, monkeypatch, in_thread):
    rewrite_log(
        monkeypatch,
        lambda lines: stretched(
            lines, "mkdirat", last_line_of(lines, "mkdirat"), last_line_of(lines, "unlinkat")
        ),
    )
    directory = os.open(folder, os.O_RDONLY)
    with record(folder) as run:
        in_thread(lambda: os.mkdir("d", dir_fd=directory))
        os.rmdir("d", dir_fd=directory)
    os.close(directory)
    assert trees(run) == [{}, {"d": None}]


def test_after_a_failed_sync_no_later_one_saves_the_write(folder, monkeypatch):
    def fail(lines):
        at = last_line_of(lines, "fdatasync")
        lines[at] = lines[at].replace(b"= 0", b"= -1 EIO (Input/output error)")
        return lines

    rewrite_log(monkeypatch, fail)
    (folder / "f").write_bytes(b".")
    with record(folder) as run, open(folder / "f", "r+b", 0) as file:
        file.write(b"x")
        os.fdatasync(file)
        os.fsync(file)
        run.mark(1)
    assert contents(run, "f", marks=(1,)) == {b".", b"x"}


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


@pytest.mark.slow
def test_cut_and_shuffled_lines_give_an_error_or_still_the_real_folder(folder, monkeypatch):
    rewrite_log(monkeypatch, lambda lines: damage(lines, random.Random(seed)))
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
