import bisect
import contextlib
import gc
import math
import random
import weakref

import pytest

from tfenv._deadlines import Deadlines


class Cycle:
    def __init__(self):
        self.itself = self


def drain(deadlines):
    return list(iter(lambda: deadlines.pop_due(math.inf), None))


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_a_sorted_list(seed):
    rng, deadlines = random.Random(seed), Deadlines()
    model, handles = [], []  # The model holds (deadline, item), and items count up.
    for item in range(3000):
        # Growing and shrinking in turn makes the heap compact with items still in it.
        weights = (90, 4, 3, 3) if item // 300 % 2 == 0 else (8, 88, 2, 2)
        [action] = rng.choices(["add", "cancel", "pop", "peek"], weights)
        if action == "add":
            timed = rng.choice([math.inf, *range(-5, 25)]), item
            handles.append((deadlines.add(*timed), timed))
            bisect.insort(model, timed)
        elif action == "cancel" and handles:
            index = rng.randrange(len(handles))
            serial, timed = handles.pop(index) if rng.random() < 0.9 else handles[index]
            assert deadlines.cancel(serial) == (timed[1] if timed in model else None)
            model = [each for each in model if each != timed]
        elif action == "pop":
            now = rng.randrange(-10, 25)
            due = model.pop(0) if model and model[0][0] <= now else None
            assert deadlines.pop_due(now) == due
        elif action == "peek":
            assert deadlines.earliest_nanos() == (model[0][0] if model else None)
        assert len(deadlines) == len(model)
    assert drain(deadlines) == model


def test_none_is_an_item_like_any_other():
    deadlines = Deadlines()
    deadlines.add(1, None)
    assert drain(deadlines) == [(1, None)]


def test_a_serial_from_before_clear_cancels_nothing_after_it():
    deadlines = Deadlines()
    old = deadlines.add(1, "old")
    deadlines.clear()
    deadlines.add(2, "new")
    assert (deadlines.cancel(old), drain(deadlines)) == (None, [(2, "new")])


def test_what_is_cancelled_is_released_and_does_not_pile_up():
    deadlines, item = Deadlines(), set()
    reference = weakref.ref(item)
    deadlines.add(0, "stays")
    for deadline in range(1, 5000):
        deadlines.cancel(deadlines.add(deadline, item))
    del item
    assert reference() is None
    assert len(deadlines._heap) < 100


def test_an_add_survives_a_finalizer_that_cancels_enough_to_compact():
    deadlines = Deadlines()
    doomed = [deadlines.add(100, "doomed") for _ in range(200)]
    gc.disable()
    try:
        garbage = Cycle()
        weakref.finalize(garbage, lambda: [deadlines.cancel(serial) for serial in doomed])
        del garbage
        # With no spare pair left to reuse, the one that `add` makes starts a collection.
        pairs = [(number, number) for number in range(5000)]
    finally:
        gc.enable()
    deadlines.add(1, "kept")
    del pairs
    gc.collect(0)
    assert drain(deadlines) == [(1, "kept")]


@pytest.mark.parametrize("meanwhile", ["add", "cancel", "pop", "interrupt"])
def test_a_compaction_loses_nothing_to_a_call_that_lands_inside_it(meanwhile):
    deadlines, expected = Deadlines(), [(deadline, "kept") for deadline in range(10)]
    serials = [deadlines.add(*timed) for timed in expected]
    doomed = [deadlines.add(100, "doomed") for _ in range(200)]
    landed = []

    class Items(dict):
        def __contains__(self, serial):
            if serial == serials[5] and not landed:
                landed.append(True)
                if meanwhile == "add":
                    deadlines.add(-1, "added")
                    expected.insert(0, (-1, "added"))
                elif meanwhile == "cancel":
                    assert deadlines.cancel(serials[2]) == expected.pop(2)[1]
                elif meanwhile == "pop":
                    assert [deadlines.pop_due(9) for _ in range(4)] == expected[:4]
                    del expected[:4]
                else:
                    raise KeyboardInterrupt
            return super().__contains__(serial)

    deadlines._items = Items(deadlines._items)
    for serial in doomed:
        with contextlib.suppress(KeyboardInterrupt):
            deadlines.cancel(serial)
    assert landed
    assert drain(deadlines) == expected
