"""A fork waits for tfenv's first calls on other threads, and for nothing else."""

import ast
import itertools
from pathlib import Path

import pytest

import tfenv
from tests.processes.test_fork import run
from tests.support import places, servers
from tfenv import Env

HELPERS = """
has_begun, may_end = threading.Event(), threading.Event()
from tfenv._interrupts import import_whole

def begin(load):
    (thread := threading.Thread(target=load, args=["slow"], daemon=True)).start()
    return thread

def when_the_fork_waits(action):
    sleep, forker = time.sleep, threading.get_ident()
    def pause(seconds):
        if threading.get_ident() == forker:
            action()
        sleep(seconds)
    time.sleep = pause
"""

SLOW_MODULE = """
import __main__
__main__.has_begun.set()
__main__.may_end.wait()
{rest}
is_whole = True
"""


def run_beside_slow_module(folder, script, rest=""):
    (folder / "slow.py").write_text(SLOW_MODULE.format(rest=rest))
    run(HELPERS + script, cwd=folder, timeout=50)


def test_a_fork_leaves_an_unrelated_import_and_the_os_module_alone(tmp_path):
    script = """
waits = []
when_the_fork_waits(lambda: (waits.append(1), may_end.set()))
thread = begin(__import__)
has_begun.wait()
if not fork():
    os._exit(Env().file_exists("memory://absent"))
assert thread.is_alive() and not waits
assert os.register_at_fork is sys.modules["posix"].register_at_fork
"""
    run_beside_slow_module(tmp_path, script)


USES_THE_HOOKS_LOCKS = """
import concurrent.futures, logging
def use_locks():
    logging.getLogger("slow")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(int)
use_locks()
"""


@pytest.mark.parametrize("loaded", ["os", "logging", "concurrent.futures.thread"])
def test_a_child_gets_the_whole_of_a_module_that_tfenv_was_loading(loaded, tmp_path):
    script = f"""
assert "logging" not in sys.modules
import {loaded}
when_the_fork_waits(may_end.set)
begin(import_whole)
has_begun.wait()
fork()
assert sys.modules["slow"].is_whole
(thread := threading.Thread(target=sys.modules["slow"].use_locks)).start()
thread.join()
"""
    run_beside_slow_module(tmp_path, script, USES_THE_HOOKS_LOCKS)


def test_a_first_call_that_begins_during_a_fork_waits_for_it(tmp_path):
    script = """
def in_a_later_hook():
    threads.append(begin(import_whole))
    has_begun.wait()  # The thread sets this whether it pauses or goes on into the module.

# Hooks run newest first, so tfenv is loaded again to put its own ahead of this one.
os.register_at_fork(before=in_a_later_hook)
for name in [name for name in sys.modules if name.startswith("tfenv")]:
    del sys.modules[name]
from tfenv._interrupts import import_whole

threads, sleep = [], time.sleep
time.sleep = lambda seconds: (has_begun.set(), sleep(seconds))
if not fork():
    may_end.set()
    os._exit("slow" in sys.modules or not import_whole("slow").is_whole)
may_end.set()
threads[0].join()
assert sys.modules["slow"].is_whole
"""
    run_beside_slow_module(tmp_path, script)


def test_a_fork_gives_up_once_on_a_stuck_import_and_the_child_does_not_hang(tmp_path):
    script = """
sys.modules["tfenv._fork"]._MOST_PAUSES_FOR_AN_IMPORT = 5
waits = []
when_the_fork_waits(lambda: waits.append(1))
begin(import_whole)
has_begun.wait()
for _ in range(2):
    if not fork():
        try:
            import_whole("slow")
        except ImportError as error:
            os._exit("stuck importing slow" not in str(error))
        os._exit(1)
assert len(waits) == 5
"""
    run_beside_slow_module(tmp_path, script)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_fork_waits_only_for_the_first_request_of_a_client(is_first):
    script = f"""
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/slow":
            has_begun.set()
            may_end.wait()
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
    def log_message(self, *details):
        pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
def read(name):
    env.read_file(f"http://127.0.0.1:{{server.server_port}}/{{name}}")
if not {is_first}:
    read("quick")
thread = begin(read)
has_begun.wait()
when_the_fork_waits(may_end.set)
if not fork():
    os._exit(0)
assert may_end.is_set() == {is_first}
may_end.set()
thread.join()
"""
    run(HELPERS + script, Env(), timeout=50)


NO_UNGUARDED_IMPORTS = """
from tfenv import _fork
class Finder:
    def find_spec(self, name, *details):
        is_import = sys._getframe(2).f_globals["__name__"] != "importlib.util"
        if is_import and not _fork._blocks:
            print("A fork would not have waited for", name, file=sys.stderr)
sys.meta_path.insert(0, finder := Finder())
{calls}
sys.meta_path.remove(finder)
"""


@pytest.mark.slow
@places.on("local", "memory", "sftp", "s3", "gcs", "azure")
def test_a_backend_imports_only_while_forks_wait(place):
    calls = """
env.create_dir(root + "/d")
env.write_file(root + "/d/f", bytes(9 << 20))
env.copy_tree(root + "/d", root + "/e")
env.rename_file(root + "/e/f", root + "/g")
env.read_file(root + "/g"), env.fs_info(root), list(env.list_files(root))
env.get_matching_paths(root + "/*")
env.delete_recursively(root + "/d")
"""
    run(NO_UNGUARDED_IMPORTS.format(calls=calls), *place)


@pytest.mark.slow
def test_a_web_request_imports_only_while_forks_wait(tmp_path):
    (tmp_path / "f").touch()
    with servers.http(tmp_path, ranges=True) as address:
        by_name = address.replace("127.0.0.1", "localhost")  # Looking a name up imports a codec.
        run(NO_UNGUARDED_IMPORTS.format(calls="env.read_file(root + '/f')"), Env(), by_name)


def imports_in_functions(path):
    """Yield each import statement in a function, with the statement before it."""
    for function in ast.walk(ast.parse(path.read_text())):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            for node, field in itertools.product(
                ast.walk(function), ["body", "orelse", "finalbody"]
            ):
                if isinstance(block := getattr(node, field, None), list):
                    for before, statement in itertools.pairwise([ast.Pass(), *block]):
                        if isinstance(statement, ast.Import | ast.ImportFrom):
                            yield statement, before


def test_import_whole_comes_before_every_import_in_a_function():
    package = Path(tfenv.__file__).parent
    # The first two run before a program has threads, and the others implement the rule.
    exempt = ("cli/", "testing/_plugin", "_fork.py", "_interrupts.py")
    unguarded = []
    for path in package.rglob("*.py"):
        if not (name := str(path.relative_to(package))).startswith(exempt):
            for statement, before in imports_in_functions(path):
                module, first = getattr(statement, "module", None), statement.names[0].name
                modules = [module, f"{module}.{first}"] if module else [first]
                if ast.unparse(before) not in [f"import_whole({each!r})" for each in modules]:
                    unguarded.append(f"{name}:{statement.lineno}")
    assert unguarded == []
