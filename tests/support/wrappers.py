"""Wrappers as users write them."""

import collections

from tfenv.fs import FileSystem, ForwardingFileSystem

PRIMITIVES = [
    "create_dir",
    "delete_dir",
    "delete_file",
    "describe",
    "list_dir",
    "lock",
    "open_read",
    "open_write",
    "permissions",
    "read_link",
    "rename_file",
    "stat",
    "sync_dir",
]


def passing_on(name):
    def method(self, *args, **kwargs):
        return getattr(self.fs, name)(*args, **kwargs)

    return method


class _HoldsAnother(FileSystem):
    def __init__(self, fs):
        self.fs = fs


# It has the primitives, and knows of no other method.
HandWritten = type("HandWritten", (_HoldsAnother,), {name: passing_on(name) for name in PRIMITIVES})


class Unchanged(ForwardingFileSystem):
    pass


class Optionless(ForwardingFileSystem):
    """It leaves out `options`, as a wrapper may."""

    def open_write(self, path, mode, *, permissions=None):
        return super().open_write(path, mode, permissions=permissions)


def watching(fs, names=PRIMITIVES):
    """Wrap `fs` in a subclass that overrides these methods, to list their paths in `seen`."""

    def noting(name):
        def method(self, path, *args, **kwargs):
            self.seen[name].append(path)
            return getattr(super(kind, self), name)(path, *args, **kwargs)

        return method

    kind = type("Watching", (ForwardingFileSystem,), {name: noting(name) for name in names})
    wrapper = kind(fs)
    wrapper.seen = collections.defaultdict(list)
    return wrapper


def wrap(env, scheme, *wrappers):
    """Put wrappers, innermost first, around a scheme's filesystem, and return the outermost."""
    fs = env.get_file_system(scheme)
    for wrapper in wrappers:
        fs = wrapper(fs)
    env.register_file_system(scheme, fs)
    return fs
