"""Calls that change what a thread holds."""

from __future__ import annotations

import dataclasses
import os

from tfenv.testing._trace.log import Call, Descriptor
from tfenv.testing._trace.machine import Machine, handles
from tfenv.testing._trace.tasks import Handle, Launch, Task, command_of

# Others may act on these before they end: a child runs, and a number is given out again.
ACT_AT_ONCE = ("clone", "clone3", "fork", "vfork", "close", "close_range")


@handles("clone", "clone3", "fork", "vfork")
def _start(machine: Machine, call: Call, arguments: list[str]) -> None:
    parent, is_thread = machine.tasks[call.task], "CLONE_THREAD" in call.arguments
    child = Task(
        Launch(parent.launch.command, parent.launch, call.task, call.time, is_thread),
        parent.surroundings,
        parent.handles,
    )
    if "CLONE_FS" not in call.arguments:
        child.surroundings = dataclasses.replace(child.surroundings)
    if "CLONE_FILES" not in call.arguments:
        child.handles = dict(child.handles)
    machine.tasks[call.result or 0] = child


@handles("execve", "execveat")
def _execute(machine: Machine, call: Call, arguments: list[str]) -> None:
    task = machine.tasks[call.task]
    words = [os.fsdecode(text.read()) for text in call.texts[1:60]]
    task.launch = task.launch._replace(command=command_of(words), is_thread=False)
    task.handles = {
        number: each for number, each in task.handles.items() if not each.closes_on_exec
    }


@handles("close")
def _close(machine: Machine, call: Call, arguments: list[str]) -> None:
    machine.tasks[call.task].handles.pop(_number(arguments[0]), None)


@handles("close_range")
def _close_range(machine: Machine, call: Call, arguments: list[str]) -> None:
    task = machine.tasks[call.task]
    if "UNSHARE" in arguments[2]:
        task.handles = dict(task.handles)
    last = 2**32 if arguments[1].startswith("~") else _number(arguments[1])
    for number in [each for each in task.handles if _number(arguments[0]) <= each <= last]:
        if "CLOEXEC" in arguments[2]:
            task.handles[number] = task.handles[number]._replace(closes_on_exec=True)
        else:
            del task.handles[number]


@handles("dup", "dup2", "dup3")
def _duplicate(machine: Machine, call: Call, arguments: list[str]) -> None:
    handles, number = machine.tasks[call.task].handles, call.result or 0
    if not (opening := machine.opening(call, arguments[0])):
        handles.pop(number, None)
    elif number != _number(arguments[0]):
        handles[number] = Handle(opening, "CLOEXEC" in call.arguments)


@handles("fcntl")
def _control(machine: Machine, call: Call, arguments: list[str]) -> None:
    if arguments[1].startswith("F_DUPFD"):
        _duplicate(machine, call, arguments)
    elif arguments[1] == "F_SETFD":
        set_closes_on_exec(machine, call, arguments[0], "FD_CLOEXEC" in arguments[2])
    elif arguments[1] == "F_SETFL":
        opening = machine.opening(call, arguments[0])
        if opening and opening.flags is not None:
            appends = os.O_APPEND * ("O_APPEND" in arguments[2])
            opening.flags = opening.flags & ~os.O_APPEND | appends


def set_closes_on_exec(machine: Machine, call: Call, descriptor: str, closes: bool) -> None:
    if opening := machine.opening(call, descriptor):
        machine.tasks[call.task].handles[_number(descriptor)] = Handle(opening, closes)


@handles("chdir", "fchdir")
def _change_directory(machine: Machine, call: Call, arguments: list[str]) -> None:
    directory = machine.found(call, "AT_FDCWD" if call.texts else arguments[0])
    machine.tasks[call.task].surroundings.directory = directory


@handles("umask")
def _set_umask(machine: Machine, call: Call, arguments: list[str]) -> None:
    machine.tasks[call.task].surroundings.umask = int(arguments[0], 8)


def _number(descriptor: str) -> int:
    return Descriptor.parse(descriptor).number or 0
