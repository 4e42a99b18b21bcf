"""A store with a primary and a replica, and the search that finds how it can lose a write.

`python examples/replicated_store.py` shows the loss in the first version, and then passes the
mended one. Pass a token from its report to replay that run.
"""

import socket
import sys

from tfenv import Env
from tfenv.testing import ScheduleFailure, explore, replay

LOG, PORT = "/tmp/log", 7000


def ask(host: str, line: bytes) -> bytes:
    with socket.create_connection((host, PORT), timeout=5) as peer, peer.makefile("rb") as replies:
        peer.sendall(line)
        return replies.readline()


def put_hastily(log, line, client, replica):
    log.append(line)
    log.flush()
    client.sendall(b"ok\n")
    log.sync()
    if replica:
        ask(replica, line)


def put_safely(log, line, client, replica):
    log.append(line)
    log.sync()
    if replica is None or ask(replica, line) == b"ok\n":
        client.sendall(b"ok\n")


def serve(put, replica=None):
    """Append each client's line to the log."""
    env = Env.default()
    with env.new_appendable_file(LOG) as log, socket.create_server(("", PORT)) as server:
        env.sync_dir("/tmp")
        while True:
            client, _ = server.accept()
            with client, client.makefile("rb") as lines:
                put(log, lines.readline(), client, replica)


def write_and_cut_power(env, put):
    primary, replica = env.add_host("primary"), env.add_host("replica")
    replica.start_thread(serve, put)
    primary.start_thread(serve, put, "replica")
    env.wait_idle()
    assert ask("primary", b"x=1\n") == b"ok\n"
    primary.power_cut()
    env.wait_idle()
    logs = primary.read_file(LOG), replica.read_file(LOG)
    assert b"x=1\n" in logs, f"an acknowledged write is in neither log: {logs}"


def first_version(env):
    write_and_cut_power(env, put_hastily)


def mended_version(env):
    write_and_cut_power(env, put_safely)


def main() -> None:
    try:
        if sys.argv[1:]:
            replay(first_version, sys.argv[1])
        explore(first_version)
    except ScheduleFailure as failure:
        print(failure)
    if not sys.argv[1:]:
        print(f"\nThe mended version passes {explore(mended_version).runs} runs.")


if __name__ == "__main__":
    main()
