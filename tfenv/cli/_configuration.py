"""The Env that the file commands work through."""

from collections.abc import Iterable

from tfenv.env import Env, _defaults
from tfenv.fs._schemes import family_of, row_of


def with_fsspec_configuration(env: Env, arguments: Iterable[object]) -> Env:
    """Return an Env with the options in fsspec's files and variables, if a URL needs them.

    An Env that a program has put in place with `use_env` has its own, and stays.
    """
    if env is not _defaults[0][0] or not any("://" in str(each) for each in arguments):
        return env
    from fsspec.config import conf

    options: dict[str, dict[str, object]] = {}
    for scheme, given in conf.items():
        if row_of(scheme) and isinstance(given, dict):
            options.setdefault(family_of(scheme), {}).update(given)
    return Env(storage_options=options) if options else env
