"""Calls that change what a thread holds."""

from __future__ import annotations

import dataclasses
import os
import re

from tfenv.testing._trace.events import Resized
from tfenv.testing._trace.log import Call, Descriptor
from tfenv.testing._trace.machine import Machine, handles
from tfenv.testing._trace.tasks import Handle, Launch, Task, command_of

# Others may act on these before they end: a child runs, and a number is given out again.
ACT_AT_ONCE = ("clone", "clone3", "fork", "vfork", "close", "close_range")
_TRANSLATED = re.compile(r"/\* (\d+) in strace's PID NS \*/")


@handles("clone", "clone3", "fork", "vfork")
def _start(machine: Machine, call: Call, arguments: list[str]) -> None:
    parent, is_thread = machine.tasks[call.task], "CLONE_THREAD" in call.arguments
    # In a PID namespace, the call returns a number other than the one that the log goes by.
    number = int(found[1]) if (found := _TRANSLATED.search(call.remark)) else call.result or 0
    main_task = parent.launch.main_task if is_thread else number
    if "CLONE_NEWNS" in call.arguments:
        _enter_namespace(machine, call, arguments)
    child = Task(
        Launch(parent.launch.command, main_task, parent.launch, call.task, call.time, is_thread),
        parent.surroundings,
        parent.handles,
    )
    if "CLONE_FS" not in call.arguments:
        child.surroundings = dataclasses.replace(child.surroundings)
    if "CLONE_FILES" not in call.arguments:
        child.handles = dict(child.handles)
    machine.tasks[number] = child
    machine.launches[number].append((call.time, child.launch))


@handles("unshare", "setns", "chroot", "pivot_root")
def _enter_namespace(machine: Machine, call: Call, arguments: list[str]) -> None:
    if call.name != "unshare" or "CLONE_NEWNS" in call.arguments:
        machine.not_followed.append(
            f"called {call.name}, after which its paths may lead elsewhere than they do here."
            " Record inside its container or namespace"
        )


@handles("execve", "execveat")
def _execute(machine: Machine, call: Call, arguments: list[str]) -> None:
    task = machine.tasks[call.task]
    words = [os.fsdecode(text.read()) for text in call.texts[1:60]]
    task.launch = task.launch._replace(command=command_of(words), is_thread=False)
    machine.launches[call.task].append((call.time, task.launch))
    task.handles = {
        number: each for number, each in task.handles.items() if not each.closes_on_exec
    }


@handles("close")
def _close(machine: Machine, call: Call, arguments: list[str]) -> None:
    handle = machine.tasks[call.task].handles.pop(_number(arguments[0]), None)
    length = machine.length_after_failed_close
    if handle and length is not None and call.remark.startswith((" ENOSPC ", " EIO ")):
        machine.add(call, Resized(handle.opening.node, handle.opening.node.path(), length))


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
