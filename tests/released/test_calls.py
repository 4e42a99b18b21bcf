"""Every call that a release allowed must still bind, or have its step in the changelog."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tests.test_surface import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.txt"))
Parameter = inspect.Parameter
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def name_of(line):
    return re.match(r"[\w.]+", line)[0]


def signature_of(line):
    found = re.fullmatch(r"[\w.]+(\(.*\))( abstract)?", line.replace("<factory>", "'a factory'"))
    return found and inspect.signature(eval(f"lambda {found[1][1:-1]}: None"))


def calls(signature):
    """Yield each shape of call: any number of arguments by position, and the rest by keyword."""
    named = [each for each in signature.parameters.values() if each.kind not in VARIADIC]
    kinds = {each.kind for each in signature.parameters.values()}
    positional = [each.name for each in named if each.kind in BY_POSITION]
    for count in range(len(positional) + 1):
        rest = [each for each in named[count:] if each.kind != Parameter.POSITIONAL_ONLY]
        for keywords in (rest, [each for each in rest if each.default is each.empty]):
            yield positional[:count], {each.name: each.name for each in keywords}
    keywords = {each.name: each.name for each in named[len(positional) :]}
    if Parameter.VAR_POSITIONAL in kinds:
        yield [*positional, "one more"], keywords
    if Parameter.VAR_KEYWORD in kinds:
        yield positional, {**keywords, "any_keyword": 0}


def received(signature, args, kwargs):
    """Return what each parameter gets from a call, or None if the call does not bind."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments.items()


def still_binds(old, new):
    for args, kwargs in calls(old):
        before, now = received(old, args, kwargs), received(new, args, kwargs)
        if before is not None and (now is None or not before <= now):
            return False
    return True


def breaks(released, current):
    """Name what a program written against the `released` lines would trip over."""
    lines = {name_of(line): line for line in current}
    for line in released:
        name, old = name_of(line), signature_of(line)
        if name not in lines:
            yield name
        elif old:
            if not (new := signature_of(lines[name])) or not still_binds(old, new):
                yield name
        elif ": " in line:
            ancestors = {kind.__name__ for kind in pkgutil.resolve_name(name).__mro__}
            if not ancestors >= set(line.partition(": ")[2].split(", ")):
                yield name
        elif " = " in line and lines[name] != line:
            yield name
    # A subclass that was complete would no longer be.
    classes = {name_of(line) for line in released}
    abstract = {name_of(line) for line in released if line.endswith(" abstract")}
    for name, line in lines.items():
        if (
            line.endswith(" abstract")
            and name not in abstract
            and name.rpartition(".")[0] in classes
        ):
            yield name


@pytest.mark.parametrize("pinned", RELEASES, ids=lambda path: path.parent.name)
def test_released_calls_still_bind(pinned):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    broken = breaks(pinned.read_text().splitlines(), list(surface()))
    assert [name for name in broken if name.rpartition(".")[2] not in changelog] == []


@pytest.mark.parametrize(
    ("now", "is_a_break"),
    [
        ("f(a, b=1, *, c=2, new=None)", False),
        ("f(a, b=1, new=None, *, c=2)", False),
        ("f(a=0, b=1, c=2)", False),
        ("f(a, b=1, *, c=2, new)", True),
        ("f(a, new=None, b=1, *, c=2)", True),
        ("f(a, *, b=1, c=2)", True),
        ("f(a, /, b=1, *, c=2)", True),
        ("f(renamed, b=1, *, c=2)", True),
        ("f(a, b=3, *, c=2)", True),
        ("f(a, b=1)", True),
        ("f", True),
        ("g(a, b=1, *, c=2)", True),
    ],
)
def test_what_counts_as_a_break(now, is_a_break):
    assert list(breaks(["f(a, b=1, *, c=2)"], [now])) == ["f"] * is_a_break


def test_a_new_abstract_method_is_a_break():
    assert list(breaks(["C"], ["C", "C.m() abstract", "D", "D.m() abstract"])) == ["C.m"]
