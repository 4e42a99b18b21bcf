"""Racy programs. Each takes the env, and whether to run its mended form."""

import asyncio
import contextlib
import queue
import socket
import threading
import time

import cachetools


def run_all(**targets):
    threads = [threading.Thread(target=target, name=name) for name, target in targets.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def lost_update(env, mended=False):
    lock, account = threading.RLock(), {"balance": 0}

    def deposit():
        with lock if mended else contextlib.nullcontext():
            with lock:
                balance = account["balance"]
            with lock:
                account["balance"] = balance + 1

    run_all(ann=deposit, bob=deposit)
    assert account["balance"] == 2


def unlocked_increment(env, mended=False):
    guard, counter = threading.Lock() if mended else contextlib.nullcontext(), [0]

    def increment():
        with guard:
            value = counter[0]
            counter[0] = value + 1

    run_all(ann=increment, bob=increment)
    assert counter == [2]


def lock_order(env, mended=False):
    first, second = threading.Lock(), threading.Lock()

    def take(outer, inner):
        with outer, inner:
            pass

    other_order = (first, second) if mended else (second, first)
    run_all(ann=lambda: take(first, second), bob=lambda: take(*other_order))


def if_for_while(env, mended=False):
    filled, items = threading.Condition(), []

    def consume():
        with filled:
            if not items:
                filled.wait()
            while mended and not items:
                filled.wait()
            items.pop()

    def produce():
        for item in range(2):
            with filled:
                items.append(item)
                filled.notify()

    run_all(producer=produce, ann=consume, bob=consume)


def dropped_job(env, mended=False):
    jobs, done, stopping = queue.Queue(), [], []

    def work():
        while True:
            try:
                done.append(jobs.get(timeout=0.1))
            except queue.Empty:
                if stopping and (not mended or jobs.empty()):
                    return

    def submit():
        time.sleep(0.7)
        jobs.put("job")
        stopping.append(True)

    run_all(worker=work, client=submit)
    assert done == ["job"]


def check_then_create(env, mended=False):
    leaders = []

    def elect():
        if not env.file_exists("/tmp/leader"):
            with contextlib.suppress(FileExistsError), env.open("/tmp/leader", "wx"[mended]):
                leaders.append(threading.current_thread().name)

    run_all(ann=elect, bob=elect)
    assert len(leaders) == 1


def inside_a_package(env, mended=False):
    """cachetools says that its classes need a lock."""
    cache = cachetools.LRUCache(maxsize=1)
    guard = threading.Lock() if mended else contextlib.nullcontext()

    def insert(key):
        with guard:
            cache[key] = key

    run_all(ann=lambda: insert("a"), bob=lambda: insert("b"))
    assert len(cache) == 1


def inside_a_line(env, mended=False):
    guard, counter = threading.Lock() if mended else contextlib.nullcontext(), [0]

    def increment():
        with guard:
            counter[0] += 1

    run_all(ann=increment, bob=increment)
    assert counter == [2]


def sleep_for_join(env, mended=False):
    done = []
    thread = threading.Thread(target=done.append, args=[True], name="worker")
    thread.start()
    thread.join() if mended else time.sleep(0.1)
    was_done = bool(done)
    thread.join()
    assert was_done


def slow_callback(env, mended=False):
    """A task is given a moment to register, and is then assumed to have done so."""

    async def main():
        registered = asyncio.Event()

        async def register():
            for _ in range(5):
                await asyncio.sleep(0)
            registered.set()

        task = asyncio.create_task(register())
        await (registered.wait() if mended else asyncio.sleep(0.01))
        assert registered.is_set()
        await task

    asyncio.run(main())


def tied_timers(env, mended=False):
    """The reply is assumed to be too late, though it comes at the very deadline."""

    async def main():
        replied = asyncio.Event()

        async def reply():
            await asyncio.sleep(1.001 if mended else 1)
            replied.set()

        task = asyncio.create_task(reply())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await replied.wait()
            raise AssertionError("the reply was in time")
        await task

    asyncio.run(main())


def short_read(env, mended=False):
    """One `recv` is taken for a whole message."""
    ours, theirs = socket.socketpair()
    received = []

    def send():
        theirs.sendall(b"head")
        theirs.sendall(b"body")

    def receive():
        received.append(ours.recv(8, socket.MSG_WAITALL if mended else 0))

    with ours, theirs:
        run_all(sender=send, receiver=receive)
    assert received == [b"headbody"]


def one_moment_in_many(env, mended=False):
    """The reader must come at just one of the writer's steps."""
    lock, progress = threading.Lock(), [0]

    def write():
        for step in range(90):
            with lock:
                progress[0] = step

    def read():
        with lock:
            assert mended or progress[0] != 77

    run_all(writer=write, reader=read)
