"""Calls on mappings, and the lines about them that the relay adds to the log."""

from __future__ import annotations

from tfenv.testing._trace.events import MappingRead, Synced
from tfenv.testing._trace.file_calls import SYNC_ERRORS, edited
from tfenv.testing._trace.log import Call
from tfenv.testing._trace.machine import Machine, handles
from tfenv.testing._trace.names import Node

ADDED_BY_THE_RELAY = ("mapped_file", "mapped_span", "mapped_bytes")


@handles("mmap")
def _map(machine: Machine, call: Call, arguments: list[str]) -> None:
    if "PROT_WRITE" in arguments[2] and "MAP_SHARED" in arguments[3]:
        machine.node(call, arguments[4]).is_mapped = True


@handles("mprotect", "pkey_mprotect", "munmap")
def _ignore(machine: Machine, call: Call, arguments: list[str]) -> None:
    """These are traced only so that the relay sees them."""


@handles("mapped_file")
def _name(machine: Machine, call: Call, arguments: list[str]) -> None:
    node = machine.mapped[int(arguments[0]), int(arguments[1])] = machine.node(call, arguments[2])
    machine.last_mapped[node] = machine.step(call, MappingRead(node, node.path(), None, [], ()))


@handles("mapped_span")
def _note_span(machine: Machine, call: Call, arguments: list[str]) -> None:
    span = range(int(arguments[2]), int(arguments[3]))
    machine.spans_being_synced[call.task].append((_node(machine, arguments), span))


@handles("mapped_bytes")
def _read(machine: Machine, call: Call, arguments: list[str]) -> None:
    node, size, is_first = _node(machine, arguments), int(arguments[2]), arguments[3] == "1"
    pages = [*zip(map(int, arguments[4::2]), call.texts, strict=True)]
    spans = [span for each, span in machine.spans_being_synced[call.task] if each is node]
    edges = tuple(edge for span in spans for edge in (span.start, span.stop))
    edited(node).is_mapped = True
    machine.add(call, MappingRead(node, node.path(), size, pages, edges, is_first))


@handles("msync")
def _sync(machine: Machine, call: Call, arguments: list[str]) -> None:
    for node, span in machine.spans_being_synced.pop(call.task, ()):
        if call.result == 0 or call.remark.startswith(SYNC_ERRORS):
            machine.add(call, Synced(node, node.path(), True, call.result == 0, span))


def _node(machine: Machine, arguments: list[str]) -> Node:
    """A file that was mapped before the block is known from the scan."""
    identity = int(arguments[0]), int(arguments[1])
    return machine.mapped.get(identity) or machine.names.by_identity.get(identity) or Node()
