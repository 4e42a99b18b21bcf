"""Which threads are unwound once a simulation is over, in what order, and when."""

import sys

from tfenv.testing import _source
from tfenv.testing._sim.core.steps import Action
from tfenv.testing._sim.core.task import Hold, Task

MAX_UNWINDS = 100
# A thread that never waits gets Unwind at a switch point, after this many steps of the ending.
# Lines wait longer and releases are absent, since an exception there can leave a lock taken.
_STEPS_BEFORE_UNWIND = {
    Action.ACQUIRE: 1000,
    Action.CALL: 1000,
    Action.YIELD: 1000,
    Action.LINE: 2000,
}


def has_run_too_long(task: Task, action: Action) -> bool:
    task.steps_while_ending += action is not Action.OPCODE
    return task.steps_while_ending > _STEPS_BEFORE_UNWIND.get(action, sys.maxsize)


def outlives(task: Task) -> bool:
    """Tell whether a thread is a library's and is idle, so that it should go on in real time.

    The library would not start it again. A pool of threads does, so its workers are unwound.
    """
    wait = task.wait
    if not task.is_librarys or wait is None or task.unwinds or task.pools_queue is not None:
        return False
    if task.host:
        return False
    if wait.action is not Action.EVENT_LOOP and (
        wait.deadline_nanos is not None
        or wait.action not in (Action.ITEM, Action.NOTIFICATION, Action.SOCKET)
    ):
        return False
    stack = list(_source.stack(_source.frame_of(task.ident)))
    if any(map(_source.runs_users_code, stack)):
        return False
    # Any other wait of a non-daemon is likely to keep the interpreter from exiting.
    takes_work = wait.action in (Action.ITEM, Action.SOCKET) or any(
        frame.f_code.co_qualname == "Queue.get" for frame in stack
    )
    return task.thread.daemon or takes_work


def is_left_over(task: Task) -> bool:
    return not (task.thread.daemon or task.host or task.is_idle_in_a_pool or outlives(task))


def next_to_unwind(tasks: dict[int, Task], holds: dict[object, Hold]) -> Task:
    """Choose holders before the threads that wait for their locks. Others take turns."""

    def waits_for_a_holder(task: Task) -> bool:
        if task.wait is None or task.wait.action is not Action.LOCK:
            return False
        hold = holds.get(task.wait.target)
        return hold is not None and hold[0] is not task and id(hold[0].thread) in tasks

    free = (task for task in tasks.values() if not (waits_for_a_holder(task) or outlives(task)))
    chosen = next(free, next(iter(tasks.values())))
    tasks[id(chosen.thread)] = tasks.pop(id(chosen.thread))
    chosen.must_unwind = True
    return chosen
