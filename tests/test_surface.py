"""Pins every public name and signature, so that none is added or changed by accident.

To write the file again: python -m tests.test_surface
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

from tfenv import Env

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ["", ".cache", ".errors", ".fs", ".gfile", ".testing", ".threads"]
OPEN_TO_SUBCLASSES = {"Clock", "Env", "FileSystem", "FileSystemContract", "ForwardingFileSystem"}
MADE_BY_USERS = {
    "CachingFileSystem",
    "DirEntry",
    "Env",
    "ExpiringLRUCache",
    "FakeClock",
    "FakeEnv",
    "FileInfo",
    "FileStatistics",
    "ForwardingFileSystem",
    "FreezegunClock",
    "FsInfo",
    "GFile",
    "RetryingFileSystem",
    "ThreadOptions",
}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("tfenv")


def exported():
    for suffix in MODULES:
        module = importlib.import_module("tfenv" + suffix)
        for name in sorted(module.__all__):
            if not inspect.ismodule(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing
    yield "tfenv.Env.aio", type(Env().aio)


def members(kind):
    """The public attributes that tfenv gives a class. The contract's are tests, not calls."""
    if kind.__name__ == "FileSystemContract":
        return []
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def signature(function):
    def bare(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or " at 0x" not in repr(default)
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(each) for each in parameters if each.name != "self"]))


def surface():
    for name, thing in exported():
        if not inspect.isclass(thing):
            yield name + signature(thing)
        elif issubclass(thing, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in thing)
        elif issubclass(thing, BaseException):
            yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
        else:
            yield name + (signature(thing) if thing.__name__ in MADE_BY_USERS else "")
            for member in members(thing):
                value = getattr(thing, member, None)
                abstract = " abstract" * getattr(value, "__isabstractmethod__", False)
                yield f"{name}.{member}{signature(value) if callable(value) else ''}{abstract}"


def test_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_every_public_name_has_its_contract():
    things = dict(exported())
    for name, kind in list(things.items()):
        if inspect.isclass(kind):
            for member in members(kind):
                value = getattr(kind, member, None)
                if inspect.isfunction(value) or isinstance(value, property):
                    things[f"{name}.{member}"] = value
    assert [name for name, thing in things.items() if not inspect.getdoc(thing)] == []


def test_the_reference_has_exactly_the_public_names():
    pages = Path(__file__).parents[1].glob("docs/reference/*.md")
    shown = {name for page in pages for name in re.findall(r"(?m)^::: (.*)", page.read_text())}
    elsewhere = {"tfenv.Env.aio": "tfenv._aio.AsyncEnv"}
    elsewhere["tfenv.ThreadOptions"] = "tfenv.threads.ThreadOptions"
    streams = {"tfenv.fs._files.annotations.Stream", "tfenv._aio.files.AsyncFile"}
    assert shown == {elsewhere.get(name, name) for name, _ in exported()} | streams


def test_classes_are_final():
    classes = [thing for _, thing in exported() if inspect.isclass(thing)]
    closed = [kind for kind in classes if not issubclass(kind, BaseException | enum.Enum)]
    not_final = {kind.__name__ for kind in closed if not vars(kind).get("__final__")}
    protocols = {"CachedFunction", "Editor", "Reader", "Writer"}
    assert not_final - protocols == OPEN_TO_SUBCLASSES


if __name__ == "__main__":
    PINNED.write_text("".join(line + "\n" for line in surface()))
