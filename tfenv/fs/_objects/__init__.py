"""Files and directories over any store of flat names."""

from tfenv.fs._objects.filesystem import ObjectFileSystem as ObjectFileSystem
