"""`tf.io.gfile` without TensorFlow: the same calls on `Env.default()`, raising `tfenv.errors`.

As in TensorFlow, a path without a scheme is tidied as text, so `missing/../f` means `f`, and `**`
in a pattern matches only one level. These things differ on purpose, and `GFile` lists more:

- An error is an `OSError`, is made from a message alone, and has `code` in place of `error_code`.
- `exists` and `isdir` raise an error for denied access or a lost server, and do not return False.
- `rmtree` removes a link, even a broken one, and never its target's files. A root, a mount point, a
  bucket or `.` is an `InvalidArgumentError`.
- `copy` onto the same file is an `InvalidArgumentError`, and does not empty it. A copy that fails,
  or whose source is a directory, leaves the target as it was.
- `rename` onto a broken link needs `overwrite`, and one from `file://` to a plain path works.
- `mkdir` on a file, and `makedirs` on a broken link, are errors. A new directory's mode follows the
  umask, and is not limited to 0755.
- A NUL in a path is an `InvalidArgumentError`, and does not cut the path short.
- `glob` finds matches for `//`, for `..` after a wildcard, and for a `Path` or `bytes`.
- `glob`, `listdir` and `walk` sort their results, and a directory's name never ends in a slash.
- `walk` of a missing directory calls `onerror` and yields nothing, where TensorFlow crashes.
- `walk` passes a directory that it may not read to `onerror`, and raises only if there is none.
- `glob` raises an error if it may not read the directory before its first wildcard. It logs a
  warning for any other that it skips.
- `stat().mtime_nsec` is as exact as the filesystem, and not in whole seconds.
"""

from tfenv.gfile._file import GFile
from tfenv.gfile._functions import (
    copy,
    exists,
    get_registered_schemes,
    glob,
    isdir,
    join,
    listdir,
    makedirs,
    mkdir,
    remove,
    rename,
    rmtree,
    stat,
    walk,
)

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]
