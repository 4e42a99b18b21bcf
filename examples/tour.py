"""A first look: the real clock and disk, `memory://`, a cache on fake time, and power cuts."""

import os
import tempfile
from datetime import datetime
from pathlib import Path

from tfenv import Env, errors
from tfenv.cache import ExpiringLRUCache
from tfenv.testing import FakeEnv, record


def write_sync_and_delete(env: Env, path: str) -> str:
    with env.new_writable_file(path) as file:
        file.append(b"hello")
        file.sync()
    length = env.stat(path).length
    env.delete_file(path)
    return f"wrote and synced {length} bytes, then deleted {path}"


def cut_the_power(folder: Path) -> None:
    (folder / "state").write_text("old")
    with record(folder) as run:
        (folder / "new").write_text("new")
        os.replace(folder / "new", folder / "state")
    bad = [s for s in run.crash_states() if (s.path / "state").read_text() not in ("old", "new")]
    print(f"A plain write and rename can leave {len(bad)} broken states, such as this one:")
    print(bad[0])


def main() -> None:
    env = Env.default()
    print("The time is", datetime.fromtimestamp(env.now_seconds()).astimezone())
    print("This folder is on", env.fs_type("."))

    for path in (env.temp_file_name(".txt"), "memory://tour/hello.txt"):
        print("A thread", env.start_thread(write_sync_and_delete, env, path).join())

    fake = FakeEnv(now=2)
    cache = ExpiringLRUCache[str, int](max_age=1, clock=fake.clock)
    cache.insert("answer", 42)
    for second in (3, 4):
        fake.set_now_seconds(second)
        print(f"At fake second {second}, the entry from second 2 is", cache.lookup("answer"))

    with tempfile.TemporaryDirectory() as folder:
        try:
            cut_the_power(Path(folder))
        except errors.FailedPreconditionError as error:
            print("Power cuts are left out.", error)


if __name__ == "__main__":
    main()
