"""Path patterns, matched over listings in time polynomial in the tree and the result."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from tfenv.errors import InvalidArgumentError, OpError, PermissionDeniedError
from tfenv.fs import _paths
from tfenv.fs._interface import UNNAMED, DirEntry, FileSystem
from tfenv.fs._ops.listings import paged_tree, raise_unless_absent
from tfenv.fs._ops.walk import keys_left_out, named
from tfenv.fs._schemes import row_of

_MAX_PATTERN_LENGTH = 8192
_NAMED_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "cntrl": "\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": re.escape(string.punctuation),
    "space": " \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_TOKEN = re.compile(r"\[([!^]?+)(\]?+(?:\[:\w+:\]|\\.|[^\]])*+)\]|\\(.)|(.)", re.DOTALL)
_SET_ITEM = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_ANY_DEPTH = object()

_Segment = str | re.Pattern[str] | object
# A state is a place in the tree, and how many segments of the pattern lead to it.
_State = tuple[Hashable, int]
_OnRefusal = Callable[[OpError], object]


def _set_to_regex(negated: str, body: str) -> str:
    items = ""
    for name, first, last in _SET_ITEM.findall(body):
        if name:
            if name not in _NAMED_CLASSES:
                raise InvalidArgumentError(f"Unknown character class {name!r} in a pattern")
            items += _NAMED_CLASSES[name]
        elif first <= (last or first):
            items += f"{re.escape(first)}-{re.escape(last or first)}"
    if not items:
        return "." if negated else "(?!)"
    return f"[{'^' if negated else ''}{items}]"


def _compile(segment: str) -> _Segment:
    """Return a literal name, a regular expression, or `_ANY_DEPTH`."""
    if segment == "**":
        return _ANY_DEPTH
    between_stars, literal, is_literal = [""], "", True
    for negated, members, escaped, plain in _TOKEN.findall(segment):
        is_literal &= not members and plain not in ("*", "?")
        literal += escaped + plain
        if plain == "*":
            between_stars.append("")
        elif members:
            between_stars[-1] += _set_to_regex(negated, members)
        else:
            between_stars[-1] += "." if plain == "?" else re.escape(escaped + plain)
    if is_literal:
        return literal
    first, *rest = between_stars
    # The earliest place for each piece is always as good as any, so none is tried twice.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1] if piece)
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


_ANY_NAME = _compile("*")


def matching_paths(
    fs: FileSystem, pattern: str, shown_pattern: str, on_refusal: _OnRefusal | None = None
) -> list[str]:
    """Match `pattern`, spelling the results as `shown_pattern` begins.

    With `on_refusal`, what may not be read is passed to that and skipped.
    """
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise InvalidArgumentError(f"A pattern may have at most {_MAX_PATTERN_LENGTH} characters")
    if not pattern:
        return []
    prefix, rest = _paths.split_scheme(pattern)
    root = prefix + "/" * rest.startswith("/")
    if (row := row_of(_paths.scheme_of(pattern))) and row.has_host:
        # The host part is literal, since passwords and IPv6 addresses can look like wildcards.
        server, slash, _ = rest.partition("/")
        root, rest = prefix + server + slash, rest[len(server) :]
    elif head := _exact_head(fs, prefix, rest):
        root, rest = prefix + head, rest[len(head) :]
    segments = [_compile(segment) for segment in rest.split("/") if segment]
    if segments and segments[-1] is _ANY_DEPTH:
        segments.append(_ANY_NAME)
    directories_only = pattern.endswith("/") and bool(rest)
    shown_prefix = shown_pattern.removesuffix(pattern)
    found = _Matcher(fs, segments, directories_only, on_refusal).run(root)
    return sorted(shown_prefix + (_paths.join(p, "") if directories_only else p) for p in found)


def _exact_head(fs: FileSystem, prefix: str, rest: str) -> str:
    """Return a pattern's literal start, if that is a key with `//` which a store really has."""
    literal = re.split(r"[*?[\\]", rest, maxsplit=1)[0]
    head = literal if literal == rest else literal[: literal.rfind("/") + 1]
    if "//" not in head or not fs.capabilities.is_store:
        return ""
    tidied = re.sub("/+", "/", head)
    return head if fs.file_identity(prefix + head) != fs.file_identity(prefix + tidied) else ""


class _Matcher:
    """Explores each state once, then spells out only the routes that end in a match."""

    def __init__(
        self,
        fs: FileSystem,
        segments: list[_Segment],
        directories_only: bool,
        on_refusal: _OnRefusal | None,
    ) -> None:
        self._fs = fs
        self._on_refusal = on_refusal
        self._segments = segments
        self._directories_only = directories_only
        self._listings: dict[str, list[DirEntry]] = {}
        wildcards = sum(not isinstance(segment, str) for segment in segments)
        self._list_dir = (wildcards > 1 and fs.try_lister()) or fs.list_dir
        # A store has no links, so what lies below a directory can be matched as plain text.
        self._is_flat = fs.capabilities.is_store and "." not in segments and ".." not in segments
        self._listed: set[str] = set()

    def run(self, root: str) -> set[str]:
        start: _State = (root, 0)
        routes: dict[_State, list[tuple[str, _State]]] = defaultdict(list)
        live = self._explore(start, root, routes)
        found, seen, pending = set(), set(), [(root, start)] if start in live else []
        while pending:
            item = path, state = pending.pop()
            if item not in seen:
                seen.add(item)
                if state[1] == len(self._segments):
                    found.add(path)
                pending += [
                    (_paths.join(path, name) if name else path, following)
                    for name, following in routes[state]
                    if following in live
                ]
        return found

    def _explore(
        self, start: _State, root: str, routes: dict[_State, list[tuple[str, _State]]]
    ) -> set[_State]:
        """Fill `routes`, and return the states from which a match can be reached."""
        sources: dict[_State, list[_State]] = {start: []}
        matches = []
        pending = [(start, root, False)]
        while pending:
            state, path, aliased = pending.pop()
            if state[1] == len(self._segments):
                if self._is_match(path):
                    matches.append(state)
                continue
            inside = []
            for name, index, is_alias in self._next_names(path, state[1]):
                child = _paths.join(path, name) if name else path
                # Past a link or a `..`, many paths lead to one directory.
                by_identity = (aliased or is_alias) and index < len(self._segments)
                following = (self._identity(child) if by_identity else child, index)
                routes[state].append((name, following))
                if following not in sources:
                    inside.append((following, child, aliased or is_alias))
                sources.setdefault(following, []).append(state)
            pending += reversed(inside)  # A lister reads ahead in the order of names.
        live = set()
        while matches:
            state = matches.pop()
            if state not in live:
                live.add(state)
                matches += sources[state]
        return live

    def _next_names(self, path: str, index: int) -> Iterator[tuple[str, int, bool]]:
        """Yield each next name, the segment that follows it, and whether it is an alias."""
        segment = self._segments[index]
        if (names := self._match_tree(path, index)) is not None:
            self._listed.update(_paths.join(path, name) for name in names)
            yield from ((name, len(self._segments), False) for name in names)
        elif isinstance(segment, str):
            after_wildcard = not all(isinstance(s, str) for s in self._segments[:index])
            yield segment, index + 1, after_wildcard and self._is_alias(path, segment)
        elif isinstance(segment, re.Pattern):
            files_too = index + 1 == len(self._segments) and not self._directories_only
            for entry in named(self._list(path)):
                if (files_too or entry.is_directory) and segment.fullmatch(entry.name):
                    yield entry.name, index + 1, entry.is_link
        else:
            yield "", index + 1, False
            for entry in self._list(path):
                if entry == UNNAMED:
                    raise keys_left_out(path)
                if entry.is_directory and not entry.is_link:
                    yield entry.name, index, False

    def _match_tree(self, path: str, index: int) -> list[str] | None:
        """Match the rest in one listing of all below `path`, if `**` would list all that anyway."""
        rest = self._segments[index:]
        if not self._is_flat or next((s for s in rest if s != _ANY_NAME), None) is not _ANY_DEPTH:
            return None
        try:
            if (tree := paged_tree(self._fs, path or ".")) is None:
                return None
        except OpError as error:
            self._skip_or_raise(error)
            return []
        start = len(_paths.join(path, ""))
        keys = ((info.path[start:], info.is_directory) for info in tree)
        return [*_matching_keys(rest, keys, self._directories_only)]

    def _is_alias(self, directory: str, name: str) -> bool:
        return name == ".." or self._is_link(_paths.join(directory, name))

    def _identity(self, path: str) -> Hashable:
        try:
            return "identity", self._fs.file_identity(path)
        except OpError as error:
            self._skip_or_raise(error)
            return None

    def _list(self, path: str) -> list[DirEntry]:
        if path not in self._listings:
            try:
                self._listings[path] = sorted(self._list_dir(path or "."))
            except OpError as error:
                self._skip_or_raise(error)
                self._listings[path] = []
        return self._listings[path]

    def _is_match(self, path: str) -> bool:
        if path in self._listed or (self._segments and not isinstance(self._segments[-1], str)):
            return True  # The path came from a listing, so it exists.
        try:
            return self._fs.stat(path).is_directory or not self._directories_only
        except OpError as error:
            self._skip_or_raise(error)
            return not self._directories_only and self._is_link(path)

    def _is_link(self, path: str) -> bool:
        try:
            return self._fs.read_link(path) is not None
        except OpError as error:
            self._skip_or_raise(error)
            return False

    def _skip_or_raise(self, error: OpError) -> None:
        if self._on_refusal and isinstance(error, PermissionDeniedError):
            self._on_refusal(error)
        else:
            raise_unless_absent(error)


def _matching_keys(
    segments: list[_Segment], keys: Iterable[tuple[str, bool]], directories_only: bool
) -> Iterator[str]:
    """Yield the keys that match, and the directories above them that do.

    Each key comes with whether it is a directory. A set of indexes says which segments may be next.
    """

    def with_empty_depths(indexes: set[int]) -> set[int]:
        for index in sorted(indexes):
            while index < len(segments) and segments[index] is _ANY_DEPTH:
                indexes.add(index := index + 1)
        return indexes

    def after(indexes: set[int], name: str) -> set[int]:
        following = set()
        for index in indexes - {len(segments)}:
            segment = segments[index]
            if segment is _ANY_DEPTH:
                following.add(index)
            elif segment.fullmatch(name) if isinstance(segment, re.Pattern) else segment == name:
                following.add(index + 1)
        return with_empty_depths(following)

    directories = {"": with_empty_depths({0})}
    for key, is_directory in keys:
        directory = key + "/" if is_directory else key[: key.rfind("/") + 1]
        unseen, above = [], directory
        while above not in directories:
            unseen.append(above)
            above = above[: above.rfind("/", 0, -1) + 1]
        for each in reversed(unseen):
            name = each[len(above) : -1]
            directories[each], above = after(directories[above], name), each
            if len(segments) in directories[each] and name not in ("", ".", ".."):
                yield each[:-1]
        is_wanted = not is_directory and not directories_only
        if is_wanted and len(segments) in after(directories[directory], key[len(directory) :]):
            yield key


def name_matcher(patterns: Iterable[str]) -> Callable[[str, bool], bool]:
    """Return a test of a relative path, given whether it is a directory's.

    A pattern with no slash before its end matches a name at any depth, and any other the whole
    path. A final slash asks for a directory.
    """
    compiled = []
    for pattern in patterns:
        if not isinstance(pattern, str) or not 0 < len(pattern.strip("/")) <= _MAX_PATTERN_LENGTH:
            reason = f"A pattern is 1 to {_MAX_PATTERN_LENGTH} characters, and not {pattern!r:.80}"
            raise InvalidArgumentError(reason)
        segments = [_compile(each) for each in pattern.split("/") if each not in ("", ".")]
        start = [] if "/" in pattern.rstrip("/") else [_ANY_DEPTH]
        compiled.append((start + segments, pattern.endswith("/")))

    def matches(path: str, is_directory: bool) -> bool:
        return any(
            (is_directory or not needs_directory) and _spans(segments, path.split("/"))
            for segments, needs_directory in compiled
        )

    return matches


def _spans(segments: list[_Segment], names: list[str]) -> bool:
    used = {0}  # The segments so far can account for each of these numbers of names.
    for segment in segments:
        if segment is _ANY_DEPTH:
            used = set(range(min(used, default=len(names) + 1), len(names) + 1))
        else:
            fits = segment.fullmatch if isinstance(segment, re.Pattern) else segment.__eq__
            used = {count + 1 for count in used if count < len(names) and fits(names[count])}
    return len(names) in used
