"""Where a block meets things that outlast it: low-level threads and `uuid`."""

import _thread
import datetime
import queue
import time
import uuid

import pytest

from tfenv.testing import simulate


@pytest.mark.slow
def test_a_thread_from_the_low_level_module_is_simulated():
    with simulate():
        start, woke_at = time.monotonic(), queue.SimpleQueue()
        _thread.start_new_thread(lambda: (time.sleep(3600), woke_at.put(time.monotonic())), ())
        assert woke_at.get() - start == 3600


@pytest.mark.slow
def test_uuid_times_are_virtual_inside_and_real_again_outside():
    def year():
        return 1582.79 + uuid.uuid1(1).time / (365.2425 * 86_400 * 10**7)

    before = year()
    for simulated in (2080, 2001):
        with simulate(now=datetime.datetime(simulated, 7, 1)):
            assert int(year()) == simulated
        assert year() == pytest.approx(before, abs=0.01)
