"""The GCS backend, over gcsfs's session."""

# Pickles from release 1.0 look for the two private functions here.
from tfenv.fs._fsspec.gcs.store import GcsStore, _classify, _connect

__all__ = ["GcsStore", "_classify", "_connect"]
