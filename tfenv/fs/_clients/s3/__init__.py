"""The S3 backend, over s3fs's client."""

from tfenv.fs._clients.s3.store import S3Store as S3Store
