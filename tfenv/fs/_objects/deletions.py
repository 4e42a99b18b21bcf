"""Deleting a store's objects and trees."""

from __future__ import annotations

from tfenv.errors import AbortedError, about, naming
from tfenv.fs import _paths
from tfenv.fs._interface import no_longer_at_version
from tfenv.fs._objects import names
from tfenv.fs._objects.changes import Changes
from tfenv.fs._objects.store import Object, Store
from tfenv.fs._ops import trees


def delete_objects(store: Store, doomed: list[str]) -> None:
    for failure in store.delete(doomed, {}).values():
        raise failure


def delete_version(store: Store, path: str, name: str, version: str) -> None:
    # Some servers ignore a condition on a deletion, so the version is read again first.
    found = names.find_file(store, name, as_directory=False)
    if store.version_text(found) != version:
        raise no_longer_at_version()
    for failure in store.for_operation("delete", path).delete([name], {name: found}).values():
        # SeaweedFS also refuses the condition of a repeated deletion, when the object has gone.
        if not isinstance(failure, AbortedError) or names.object_at(store, name):
            raise failure


def delete_tree(store: Store, changes: Changes, path: str) -> None:
    with trees.leaving_the_top(), naming(path):
        name = names.name_to_remove(store, path)
        changes.note(name)
        as_directory = path.endswith("/")
        if (
            store.is_link(name)
            or not names.find(store, name, as_directory=as_directory).is_directory
        ):
            doomed = [name]
        else:
            listing = store.for_operation("list", path).listing(name + "/", recursive=True)
            doomed = deepest_first(name, listing)
    failures = store.for_operation("delete", path).delete(doomed, {})
    if failures:
        files = [left for left in failures if not left.endswith("/")]
        above = {d for left in failures for d in names.ancestors(left) if len(d) >= len(name)}
        first = min(files or failures)
        failure = about(failures[first], _paths.split_scheme(path)[0] + first)
        raise trees.incomplete_deletion(failure, len(files), len(above))
    if doomed != [name]:
        with naming(path):
            while doomed := delete_hidden_directories(store, name, doomed):
                delete_objects(store, doomed)


def delete_hidden_directories(store: Store, name: str, deleted: list[str]) -> list[str]:
    """Remove the emptied directories that SeaweedFS keeps, and hides from a flat listing.

    Return the files that the `deleted` ones had hidden, as `p` hides `p/f` on MinIO.
    """
    markers, gone, uncovered = [name + "/"], set(deleted), []
    for marker in markers:  # The loop adds to this list as it runs.
        listing = store.listing(marker, recursive=False)
        markers += [each.name for each in listing if each.is_directory and each.name != marker]
        if not gone.isdisjoint(names.ancestors(marker)):
            uncovered += [each.name for each in listing if not each.is_directory]
    if len(markers) > 1:
        store.delete(markers[::-1], {})
    return uncovered


def deepest_first(directory: str, listing: list[Object]) -> list[str]:
    return sorted({found.name for found in listing} | {directory + "/"}, reverse=True)
