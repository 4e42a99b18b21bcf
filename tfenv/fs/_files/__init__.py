"""The open files that `Env` hands out."""
