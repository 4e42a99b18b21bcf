"""The S3 backend, over s3fs's client."""

import sys

from tfenv.fs._clients.s3 import calls
from tfenv.fs._clients.s3.store import S3Store as S3Store

sys.modules["tfenv.fs._clients.s3_calls"] = calls  # Pickles from release 1.0 use this name.
