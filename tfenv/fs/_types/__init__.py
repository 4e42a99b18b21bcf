"""What kind of filesystem holds a path, and what it promises."""

from tfenv.fs._types._info import FsInfo as FsInfo
from tfenv.fs._types._local import local_fs_info as local_fs_info
from tfenv.fs._types._local import local_fs_type as local_fs_type
from tfenv.fs._types._local import local_mounts as local_mounts
from tfenv.fs._types._magic import fs_type_from_magic as fs_type_from_magic
from tfenv.fs._types._traits import info_for_type as info_for_type
