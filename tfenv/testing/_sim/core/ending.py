"""The order in which threads are unwound once a simulation is over, and when."""

import sys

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


def next_to_unwind(tasks: dict[int, Task], holds: dict[object, Hold]) -> Task:
    """Choose holders before the threads that wait for their locks. Others take turns."""

    def waits_for_a_holder(task: Task) -> bool:
        if task.wait is None or task.wait.action is not Action.LOCK:
            return False
        hold = holds.get(task.wait.target)
        return hold is not None and hold[0] is not task and id(hold[0].thread) in tasks

    first = next(iter(tasks.values()))
    chosen = next((task for task in tasks.values() if not waits_for_a_holder(task)), first)
    tasks[id(chosen.thread)] = tasks.pop(id(chosen.thread))
    chosen.must_unwind = True
    return chosen
