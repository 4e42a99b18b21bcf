"""Which object a URL names, and what is at a name."""

from __future__ import annotations

import contextlib
import errno
import itertools

from tfenv.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, from_errno
from tfenv.fs import _paths
from tfenv.fs._objects.store import Object, Store, marker

# A segment like these cannot stand in a directory's listing.
NOT_NAMES = ("", ".", "..")
_MOST_SEGMENTS = 2048  # No path on Linux can have more.


def prefix_of(name: str) -> str:
    return name and name + "/"


def ancestors(name: str) -> list[str]:
    """Return `a/b` and `a` for `a/b/c`."""
    return [name[:end] for end in range(len(name) - 1, 0, -1) if name[end] == "/"]


def is_root(store: Store, name: str) -> bool:
    return "/" not in name if store.has_buckets else not name


def tidied_name(store: Store, path: str) -> str:
    """Return the name in a URL, less its empty and `.` segments."""
    parts = [p for p in _paths.split_scheme(path)[1].split("/") if p not in ("", ".")]
    if len(parts) > _MOST_SEGMENTS:
        raise InvalidArgumentError(f"A path may have at most {_MOST_SEGMENTS:,} segments")
    if ".." in parts:
        raise InvalidArgumentError("A key cannot have a '..' segment")
    if store.has_buckets:
        if not parts:
            raise InvalidArgumentError("The URL names no bucket")
        parts[0] = store.bucket_named(parts[0])
    if store.key_rules:
        store.key_rules.check("/".join(parts[1:]))
    return "/".join(parts)


def name_of(store: Store, path: str) -> str:
    """Return the name as the URL spells it if that is in use, and otherwise the tidied one."""
    tidied = tidied_name(store, path)
    bucket, _, tidied_key = tidied.partition("/")
    first, _, key = _paths.split_scheme(path)[1].lstrip("/").removesuffix("/").partition("/")
    if store.key_rules is None or key == tidied_key or first == ".":
        return tidied
    exact, as_file = f"{bucket}/{key}", not path.endswith("/")
    # Some servers refuse such a key, and then no object can have it.
    with contextlib.suppress(InvalidArgumentError, NotFoundError):
        if _is_in_use(store, exact, as_file=as_file):
            return exact
    return tidied


def _is_in_use(store: Store, name: str, *, as_file: bool) -> bool:
    # A listing is asked first, since a proxy may tidy the path of a HEAD.
    below = store.start_listing(name + "/", recursive=True, limit=2)
    try:
        if as_file and _listed(store, name):
            return True
        inside = [found.name for found in below.result() if found.name.startswith(name + "/")]
        # SeaweedFS gives a directory's marker under any spelling that it is asked for.
        return _is_kept_apart(store, name) if inside == [name + "/"] else bool(inside)
    except PermissionDeniedError:
        with contextlib.suppress(PermissionDeniedError):
            return as_file and bool(store.head(name))
        return False
    finally:
        below.cancel()


def are_one(store: Store, first: str, second: str) -> bool:
    """Say whether two names are one object's, so that a copy and a delete would lose it."""
    if tidied_name(store, first) != tidied_name(store, second):
        return False
    return first == second or not (_is_kept_apart(store, first) or _is_kept_apart(store, second))


def _is_kept_apart(store: Store, name: str) -> bool:
    # SeaweedFS finds `d/x` when it is asked for `d//x`, but shows no `d//` among what is in `d/`.
    segments = name.split("/")
    tidy = "/".join(itertools.takewhile(lambda each: each not in NOT_NAMES, segments)) + "/"
    listing = store.listing(tidy, recursive=False) if len(tidy) <= len(name) else []
    return any(f.name != tidy and (name + "/").startswith(f.name) for f in listing)


def name_below_root(store: Store, path: str) -> str:
    name = name_of(store, path)
    if is_root(store, name):
        raise InvalidArgumentError("Refusing to move or delete a filesystem root or bucket")
    return name


def name_to_remove(store: Store, path: str) -> str:
    """Do as `name_below_root` does, but never let `d//x`, which may have just gone, mean `d/x`."""
    name = name_below_root(store, path)
    refuse_other_spelling(store, path, name)
    return name


def refuse_other_spelling(store: Store, path: str, name: str) -> None:
    spelled = _paths.split_scheme(path)[1].lstrip("/").removesuffix("/").partition("/")[2]
    key = name.partition("/")[2]
    if store.key_rules and spelled != key and lookup(store, name):
        raise InvalidArgumentError(
            f"No key is spelled {spelled!r}; to move or delete {key!r}, spell it that way"
        )


def _listed(store: Store, name: str) -> Object | None:
    listing = store.listing(name, recursive=False, limit=1)
    return next((found for found in listing if found.name == name), None)


def object_at(store: Store, name: str) -> Object | None:
    try:
        return None if is_root(store, name) else store.head(name)
    except NotFoundError:
        return None
    except PermissionDeniedError as refusal:
        # AWS refuses the HEAD of a missing key unless the whole bucket may be listed.
        with contextlib.suppress(PermissionDeniedError):
            if store.key_rules:
                return _listed(store, name)
        raise refusal


def directory_at(store: Store, name: str) -> Object | None:
    """Describe a directory as a marker. Only a missing bucket is `NotFoundError`."""
    listing = store.listing(prefix_of(name), recursive=False, limit=1)
    return marker(name + "/") if listing or is_root(store, name) else None


def lookup(store: Store, name: str) -> Object | None:
    """Find the object of this name, or else the directory."""
    try:
        found = object_at(store, name)
    except PermissionDeniedError:
        # Credentials for all below `home/me/` cannot ask about `home/me` itself. Whether they
        # are of that kind shows in the listing, which is refused to any others.
        found = None
    return found or directory_at(store, name)


def find(store: Store, name: str, *, as_directory: bool) -> Object:
    """Find what must exist. A URL with a final slash asks for it `as_directory`."""
    if not as_directory:
        found = lookup(store, name)
    elif not (found := directory_at(store, name)):
        found = instead_of_directory(store, name)
    if found is None:
        raise from_errno(errno.ENOENT)
    return found


def find_either(store: Store, name: str) -> Object:
    """Do as `find` does, but ask for the directory while the object is still being asked for."""
    below = store.start_listing(prefix_of(name), recursive=False, limit=1)
    try:
        with contextlib.suppress(PermissionDeniedError):
            if found := object_at(store, name):
                return found
        if below.result() or is_root(store, name):
            return marker(name + "/")
    finally:
        below.cancel()
    raise from_errno(errno.ENOENT)


def instead_of_directory(store: Store, name: str) -> Object:
    """For a prefix with nothing below it, return its own kind of marker or raise what fits."""
    with contextlib.suppress(PermissionDeniedError):
        if found := object_at(store, name):
            if found.is_directory:
                return found
            raise from_errno(errno.ENOTDIR)
    raise from_errno(errno.ENOENT)


def find_file(store: Store, name: str, *, as_directory: bool) -> Object:
    found = find(store, name, as_directory=True) if as_directory else object_at(store, name)
    if found is None:
        with contextlib.suppress(PermissionDeniedError):  # The listing only chooses the error.
            found = directory_at(store, name)
    if found is None or found.is_directory:
        raise from_errno(errno.EISDIR if found else errno.ENOENT)
    return found
