"""The GCS backend, over gcsfs's session."""

from tfenv.fs._clients.gcs.store import GcsStore as GcsStore
