"""Tools for tests: virtual time, a disk that fails, power cuts, and a simulator for threads."""

from typing import TYPE_CHECKING

from tfenv._interrupts import import_whole

__all__ = [
    "CrashState",
    "DeadlockError",
    "Exploration",
    "FakeClock",
    "FakeEnv",
    "Fault",
    "Faults",
    "FileSystemContract",
    "FolderRecording",
    "FolderState",
    "FolderTrial",
    "FreezegunClock",
    "HostEnv",
    "Network",
    "Recording",
    "S3Server",
    "ScheduleFailure",
    "Trial",
    "each_fault",
    "explore",
    "record",
    "replay",
    "simulate",
]

if TYPE_CHECKING:
    from tfenv.testing._contract import FileSystemContract
    from tfenv.testing._disk.faults import Fault, Faults
    from tfenv.testing._fake_clock import FakeClock
    from tfenv.testing._fake_env import FakeEnv
    from tfenv.testing._fake_recording import CrashState, Recording
    from tfenv.testing._fake_trials import Trial
    from tfenv.testing._freezegun_clock import FreezegunClock
    from tfenv.testing._s3.serving import S3Server
    from tfenv.testing._sim.exploration import Exploration, explore, replay
    from tfenv.testing._sim.failures import DeadlockError, ScheduleFailure
    from tfenv.testing._sim.hosts.cluster import HostEnv
    from tfenv.testing._sim.hosts.network import Network
    from tfenv.testing._sim.simulation import simulate
    from tfenv.testing._trace.each_fault import FolderTrial, each_fault
    from tfenv.testing._trace.recording import FolderRecording, FolderState, record
else:
    # Each name is imported on first use: the pytest plugin loads this package in every run, and
    # FakeEnv must work without pytest or freezegun.
    _HOMES = {
        "CrashState": "_fake_recording",
        "DeadlockError": "_sim.failures",
        "Exploration": "_sim.exploration",
        "FakeClock": "_fake_clock",
        "FakeEnv": "_fake_env",
        "Fault": "_disk.faults",
        "Faults": "_disk.faults",
        "FileSystemContract": "_contract",
        "FolderRecording": "_trace.recording",
        "FolderState": "_trace.recording",
        "FolderTrial": "_trace.each_fault",
        "FreezegunClock": "_freezegun_clock",
        "HostEnv": "_sim.hosts.cluster",
        "Network": "_sim.hosts.network",
        "Recording": "_fake_recording",
        "S3Server": "_s3.serving",
        "ScheduleFailure": "_sim.failures",
        "Trial": "_fake_trials",
        "each_fault": "_trace.each_fault",
        "explore": "_sim.exploration",
        "record": "_trace.recording",
        "replay": "_sim.exploration",
        "simulate": "_sim.simulation",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_whole(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
