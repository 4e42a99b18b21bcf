"""What a call would find at a path of a fake, in a form that compares with another fake's."""

from __future__ import annotations

import posixpath

from tfenv.fs import _paths
from tfenv.fs._schemes import family_of
from tfenv.testing._disk.backends import FakeBackends
from tfenv.testing._disk.nodes import Directory, File, Node
from tfenv.testing._disk.posix import FakeSftpFileSystem, PosixFileSystem
from tfenv.testing._disk.store import FakeStore


def sight(backends: FakeBackends, op: str, path: str) -> object:
    """No fault, log or recording hears of this look."""
    scheme = family_of(_paths.scheme_of(path))
    with backends._disk.lock:
        if scheme in ("", "file"):
            return _in_a_tree(backends.posix, op, path.removeprefix("file://"))
        if scheme == "sftp":
            return _in_a_tree(FakeSftpFileSystem(backends._disk), op, path)
        return _in_a_store(backends.store(scheme), op, path)


def _in_a_tree(fs: PosixFileSystem, op: str, path: str) -> object:
    node: Node | None
    node, rest = fs._split_root(path)
    for name in filter(None, posixpath.normpath(f"/{rest}").split("/")):
        node = node.entries.get(name) if isinstance(node, Directory) else None
    if not isinstance(node, Directory):
        return _content(node)
    return op in ("stat", "mkdir") or {name: type(each) for name, each in node.entries.items()}


def _in_a_store(store: FakeStore, op: str, path: str) -> object:
    bucket, _, key = _paths.split_scheme(path)[1].partition("/")
    name = f"{store.bucket_named(bucket) if store.has_buckets else bucket}/{key}"
    objects, tidy = store._root.entries, posixpath.normpath(name)
    if op != "list" and (file := objects.get(name) or objects.get(tidy)):
        return _content(file)
    # Another client's listing may end its prefix in the middle of a name.
    prefixes = (f"{tidy}/", name) if op == "list" else f"{tidy}/"
    below = {each: _content(file) for each, file in objects.items() if each.startswith(prefixes)}
    return bool(below) if op in ("stat", "mkdir") else below


def _content(node: Node | None) -> object:
    if not isinstance(node, File):
        return None
    return bytes(node.data), node.mtime, node.permissions, node.attributes
