"""The GCS backend, over gcsfs's session."""

# Pickles from release 1.0 look for the two private functions here.
from tfenv.fs._clients.gcs.calls import classify as _classify
from tfenv.fs._clients.gcs.calls import connect as _connect
from tfenv.fs._clients.gcs.store import GcsStore

__all__ = ["GcsStore", "_classify", "_connect"]
