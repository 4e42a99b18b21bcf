"""Helpers for tests that expect an exploration to fail."""

import pytest

from tfenv.testing import ScheduleFailure, explore, replay


def failure_of(body, **options):
    with pytest.raises(ScheduleFailure) as caught:
        explore(body, **options)
    return caught.value


def replayed(body, token):
    with pytest.raises(ScheduleFailure) as caught:
        replay(body, token)
    return caught.value
