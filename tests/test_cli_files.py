"""The file commands: in this process on every backend, and as a shell runs them."""

import errno
import fcntl
import functools
import itertools
import json
import os
import pty
import resource
import signal
import struct
import subprocess
import sys
import termios

import pytest

from tests.support.places import fill, on, tree
from tests.support.proxy import Proxy
from tests.support.servers import KEY, SECRET, s3_options, unique_name
from tests.threads.helpers import wait_until
from tfenv import Env, use_env
from tfenv.cli import main
from tfenv.fs import ForwardingFileSystem

PYTFENV = [sys.executable, "-m", "tfenv"]
BYTES = bytes(range(256)) * 1000


@pytest.fixture
def run(capsysbinary):
    def call(env, *words, status=0):
        with use_env(env):
            found = main([str(word) for word in words])
        output, errors = capsysbinary.readouterr()
        assert found == status and bool(errors) == bool(status), errors
        return errors.decode() if status else output

    return call


@pytest.mark.slow
@on("local", "fake", "fake-s3", "s3", "gcs", "azure", "sftp")
def test_a_day_at_the_shell(place, run):
    env, root = place
    env.recursively_create_dir(f"{root}/d/empty")
    env.write_file(f"{root}/d/a", BYTES)
    run(env, "cp", f"{root}/d/a", f"{root}/d/b é")
    assert run(env, "cat", f"{root}/d/a", f"{root}/d/b é") == BYTES * 2
    assert run(env, "ls", f"{root}/d").decode() == "a\nb é\nempty/\n"
    assert run(env, "ls", "-R", root).decode() == f"{root}/d/a\n{root}/d/b é\n"
    rows = [line.split() for line in run(env, "ls", "-l", f"{root}/d").decode().splitlines()]
    assert [row[0] for row in rows] == ["256000", "256000", "-"] and rows[0][1].endswith("Z")
    listed = json.loads(run(env, "ls", "--json", f"{root}/d", f"{root}/d/empty", f"{root}/d/a"))
    [described] = json.loads(run(env, "stat", "--json", f"{root}/d/a"))
    assert listed[3] == described == vars(env.file_info(f"{root}/d/a"))
    assert json.loads(run(env, "ls", "--json", f"{root}/d/empty")) == []
    assert b"256000" in run(env, "stat", f"{root}/d/a")
    for _ in range(2):
        run(env, "cp", "-r", "--update", f"{root}/d", f"{root}/copy")
    run(env, "cp", "-r", f"{root}/d", f"{root}/into/")
    run(env, "mv", f"{root}/d/a", f"{root}/d/b é", f"{root}/new/")
    run(env, "mv", f"{root}/copy", f"{root}/new")
    run(env, "rm", f"{root}/new/b é", f"{root}/new/copy/b é", f"{root}/into/d/b é")
    assert tree(env, root) == dict.fromkeys(["into/d/a", "new/a", "new/copy/a"], BYTES)
    run(env, "rm", "-r", f"{root}/new", f"{root}/into", f"{root}/d")
    assert tree(env, root) == {}


def test_each_failure_is_one_line_and_the_rest_goes_on(fake_env, run):
    fake_env.recursively_create_dir("/d/e")
    for name in ("/d/a", "/d/b", "/d/e/a"):
        fake_env.write_file(name, name.encode())
    for command in ("ls", "cat", "stat", "rm"):
        assert run(fake_env, command, "/no", "s3://b/no", status=1).count("No such file") == 2
    assert "use -r" in run(fake_env, "rm", "/d", status=1)
    assert "use -r" in run(fake_env, "cp", "/d", "/e", status=1)
    assert "need a directory" in run(fake_env, "cp", "/d/a", "/d/b", "/file", status=1)
    assert "earlier source" in run(fake_env, "mv", "/d/a", "/d/e/a", "/tmp", status=1)
    assert "onto itself" in run(fake_env, "cp", "/d/b", "/d", status=1)
    run(fake_env, "mv", "/no", "/new/", status=1)
    run(fake_env, "cp", "/d", status=2)
    run(fake_env, "rm", "-rf", "/no")
    assert fake_env.get_children("/") == ["d", "tmp"]
    fake_env.faults.add("open", "s3://b/*", error=errno.EACCES)
    lines = run(fake_env, "cp", "-r", "/d", "s3://b/d", status=1).splitlines()
    assert [line.count("Permission denied") for line in lines] == [1, 1, 0]


@pytest.mark.parametrize("path", ["", "/", "/tmp/..", ".", "/mnt", "s3://b", "s3://b/"])
def test_rm_and_mv_have_the_guards(fake_env, run, path):
    fake_env.mount("/mnt")
    for each in (files := ["/mnt/f", "/tmp/f", "s3://b/f"]):
        fake_env.write_file(each, b"")
    assert "Refusing" in run(fake_env, "rm", "-r", path, status=1)
    run(fake_env, "mv", path, "gs://b/moved", status=1)
    assert all(map(fake_env.file_exists, files))


def test_update_takes_one_file_too(fake_env, run):
    fake_env.write_file("/tmp/f", b"src")
    fake_env.advance(1)
    fake_env.write_file("s3://b/f", b"dst")
    assert "changed later" in run(fake_env, "cp", "--update", "/tmp/f", "s3://b/", status=1)
    assert fake_env.read_file("s3://b/f") == b"dst"
    fake_env.advance(1)
    fake_env.write_file("/tmp/f", b"new")
    run(fake_env, "cp", "--update", "/tmp/f", "s3://b/")
    assert fake_env.read_file("s3://b/f") == b"new"


def test_sync_and_du(fake_env, run):
    fill(fake_env, "/tmp/src", {"a": bytes(1536), "d/b\x1b": b"22", "d/c.tmp": b"3"})
    fill(fake_env, "s3://b/dst", {"a": bytes(1536), "extra": b"", "kept.tmp": b""})
    words = ["sync", "--delete", "--exclude", "*.tmp", "/tmp/src", "s3://b/dst"]
    summary = b"1 copied, 1 deleted, 1 unchanged"
    planned = run(fake_env, *words, "--dry-run")
    assert planned == b"copy d/b\\x1b\ndelete extra\n" + summary + b" (a dry run)\n"
    assert run(fake_env, *words) == summary + b"\n"
    assert tree(fake_env, "s3://b/dst").keys() == {"a", "d/b\x1b", "kept.tmp"}
    assert (
        run(fake_env, "du", "/tmp/src", "s3://b/dst/a") == b"1539\t/tmp/src\n1536\ts3://b/dst/a\n"
    )
    assert run(fake_env, "du", "-h", "s3://b/dst") == b"1.5K\ts3://b/dst\n"
    assert "No such file" in run(fake_env, "sync", "/no", "s3://b/dst", status=1)


def test_two_trees_that_merge_do_not_share_a_name(fake_env, run):
    fill(fake_env, "/tmp", {"a/x": b"1", "b/x": b"2", "b/y": b"3"})
    assert "earlier source" in run(fake_env, "cp", "-r", "/tmp/a/", "/tmp/b/", "s3://b/", status=1)
    assert tree(fake_env, "s3://b") == {"x": b"1", "y": b"3"}


def test_cat_refuses_to_read_its_own_output(tmp_path):
    (tmp_path / "a.log").write_bytes(b"a")
    with (tmp_path / "all.log").open("wb") as output:
        command = [*PYTFENV, "cat", "a.log", "all.log"]
        done = subprocess.run(command, cwd=tmp_path, stdout=output, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"is the output" in done.stderr
    assert (tmp_path / "all.log").read_bytes() == b"a"


def test_an_unbuffered_cat_drops_nothing(tmp_path):
    (tmp_path / "f").write_bytes(BYTES)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONUNBUFFERED": "1"}}
    with subprocess.Popen([*PYTFENV, "cat", "f"], stdout=subprocess.PIPE, **options) as process:
        first = process.stdout.read(1)  # The pipe is now full, and the write is under way.
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        assert first + process.stdout.read() == BYTES
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1000, 1000))
    with (tmp_path / "full").open("wb") as output:
        options |= {"stdout": output, "stderr": subprocess.PIPE, "preexec_fn": limit}
        assert subprocess.run([*PYTFENV, "cat", "f"], **options).returncode == 1


def test_a_move_across_filesystems_deletes_only_what_is_safely_copied(fake_env, run):
    fake_env.recursively_create_dir("/d/empty")
    fake_env.write_file("/d/a", b"1")
    fault = fake_env.faults.add("close", "s3://b/*")
    run(fake_env, "mv", "/d", "s3://b/failed", status=1)
    run(fake_env, "mv", "/d/a", "s3://b/a", status=1)
    fault.remove()
    run(fake_env, "mv", "/d", "s3://b/d")
    run(fake_env, "mv", "s3://b/d", "gs://b/d")
    assert fake_env.get_children("gs://b/d") == ["a", "empty"]
    assert not fake_env.file_exists("/d") and not fake_env.file_exists("s3://b/d")

    class Meddling(ForwardingFileSystem):
        def open_write(self, path, mode, *, permissions=None):
            fake_env.write_file("gs://b/d/late", b"new")
            return super().open_write(path, mode, permissions=permissions)

    fake_env.register_file_system("az", Meddling(fake_env.get_file_system("az")))
    assert "not empty" in run(fake_env, "mv", "gs://b/d", "az://c/d", status=1)
    assert tree(fake_env, "gs://b/d") == {"late": b"new"}


def test_a_link_that_cannot_be_copied_is_a_failure_and_stops_a_move(tmp_path, run):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").touch()
    (tmp_path / "d/link").symlink_to("..")
    for words in (["cp", "-r"], ["mv"]):
        printed = run(Env(), *words, tmp_path / "d", f"memory://{unique_name()}", status=1)
        assert "link to a directory" in printed
    assert "cp -r --update" in printed and len(os.listdir(tmp_path / "d")) == 2


def test_a_move_onto_the_same_file_by_another_scheme_is_refused(sftp_server, run):
    env, name = Env(storage_options={"sftp": sftp_server[0]}), unique_name()
    (folder := sftp_server[1] / name).mkdir()
    (folder / "f").write_bytes(b"precious")
    for ends in itertools.permutations([f"sftp:///{name}/f", folder / "f"]):
        assert "onto itself" in run(env, "mv", *ends, status=1)
    assert tree(env, str(folder)) == {"f": b"precious"}


@pytest.mark.parametrize("src", ["s3://b/d", "s3://b/d/e/f"])
def test_no_power_cut_loses_a_file_that_is_being_moved(fake_env, run, src):
    fake_env.write_file("s3://b/d/e/f", b"data")
    with fake_env.record() as recording:
        run(fake_env, "mv", src, "/tmp/new/")
    for state in recording.crash_states():
        assert b"data" in [*tree(state.env, "s3://b").values(), *tree(state.env, "/tmp").values()]


def test_a_copy_to_a_descriptors_name_does_not_replace_its_file(tmp_path):
    (tmp_path / "f").write_bytes(b"new\n")
    with (tmp_path / "log").open("ab") as log:
        log.write(b"earlier\n")
        log.flush()
        subprocess.run([*PYTFENV, "cp", "f", "/dev/stdout"], cwd=tmp_path, stdout=log, check=True)
    assert (tmp_path / "log").read_bytes() == b"earlier\nnew\n"


def test_sigterm_leaves_no_sibling(tmp_path):
    with subprocess.Popen(
        [*PYTFENV, "cp", "-", "f"], cwd=tmp_path, stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(bytes(9 << 20))
        wait_until(lambda: any(each.stat().st_size for each in tmp_path.iterdir()))
        process.terminate()
        process.stdin.close()
        assert process.wait() == 143
    assert os.listdir(tmp_path) == []


def test_names_with_control_characters_stay_text(fake_env, run):
    name = "a\x1b[2J\nb"
    fake_env.put_object(f"s3://b/{name}", b"", metadata={"key": "\x1b]0;title\x07"})
    outputs = [run(fake_env, "ls", *flags, "s3://b") for flags in ([], ["-l"], ["-R"])]
    assert [output.count(b"\n") for output in outputs] == [1] * 3
    outputs += [run(fake_env, "stat", f"s3://b/{name}"), run(fake_env, "ls", "--json", "s3://b")]
    outputs += [run(fake_env, "cat", f"s3://b/{name}!", status=1).encode()]
    assert not any(b"\x1b" in output or b"\x07" in output for output in outputs)
    assert json.loads(outputs[4])[0]["path"] == f"s3://b/{name}"


def test_a_password_is_not_printed(fake_env, run):
    fake_env.write_file("sftp://host/f", b"")
    for words in (["ls", "-R"], ["ls", "--json"], ["stat"]):
        assert b"hunter2" not in run(fake_env, *words, "sftp://me:hunter2@host/")


def test_a_web_address_gives_its_name_to_the_copy(http_server, tmp_path, run):
    (http_server[1] / f"{(name := unique_name())} 1.txt").write_bytes(b"data")
    run(Env(), "cp", f"{http_server[0]}/{name}%201.txt?token=1", tmp_path)
    assert tree(Env(), str(tmp_path)) == {f"{name} 1.txt": b"data"}


def aws_variables(endpoint):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return os.environ | keys | {"AWS_ENDPOINT_URL": endpoint}


@pytest.mark.slow
def test_pipes_with_the_clients_variables_and_with_fsspecs_files(moto_endpoint, tmp_path):
    url = f"s3://bucket/{unique_name()}"
    variables = aws_variables(moto_endpoint)
    subprocess.run([*PYTFENV, "cp", "-", url], input=BYTES, env=variables, check=True)
    (tmp_path / "conf.json").write_text(json.dumps({"s3": s3_options(moto_endpoint)}))
    variables = aws_variables("http://127.0.0.1:1") | {"FSSPEC_CONFIG_DIR": str(tmp_path)}
    assert subprocess.check_output([*PYTFENV, "cp", url, "-"], env=variables) == BYTES
    assert subprocess.check_output([*PYTFENV, "cat", "-"], input=BYTES) == BYTES


@pytest.mark.parametrize("words", [["cat", "f"], ["cp", "f", "-"], ["ls", "-lR"], ["stat", "f"]])
def test_a_closed_pipe_is_quiet(tmp_path, words):
    (tmp_path / "f").write_bytes(BYTES)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PYTFENV, *words], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.slow
@pytest.mark.parametrize("words", [["cp", "-r", "."], ["cp", "0"], ["mv", "0"]])
def test_ctrl_c_and_a_refusal_print_no_traceback(moto_endpoint, tmp_path, words):
    for number in range(5):
        (tmp_path / str(number)).write_bytes(BYTES)
    with Proxy(moto_endpoint) as proxy:
        command = [*PYTFENV, *words, f"s3://bucket/{unique_name()}"]
        options = {"cwd": tmp_path, "env": aws_variables(proxy.endpoint), "stderr": subprocess.PIPE}
        proxy.on("^PUT", "stay silent", times=5)
        # A suite that runs in the background would otherwise pass on its ignoring of SIGINT.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(command, **options, preexec_fn=heed) as process:
            wait_until(lambda: proxy.fired)
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == (b"", 130)
        proxy.rules.clear()
        proxy.on("^PUT", 403, times=5)
        done = subprocess.run(command, **options)
    assert done.returncode == 1 and len(os.listdir(tmp_path)) == 5
    assert all(line.startswith(b"pytfenv: ") for line in done.stderr.splitlines())


@pytest.mark.slow
def test_cp_shows_a_bar_on_a_terminal_alone(tmp_path):
    (tmp_path / "d\x1b[2J").mkdir()
    (tmp_path / "d\x1b[2J/f").write_bytes(BYTES)
    command = [*PYTFENV, "cp", "-r", "d\x1b[2J", "copy"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(command, cwd=tmp_path, stderr=terminal, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"100%" in shown and b"250k/250k" in shown and b"\x1b[2J" not in shown
