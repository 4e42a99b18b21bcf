"""`Env.as_fsspec`: an Env's files, for the libraries that take an fsspec filesystem."""

from tfenv._view.registry import in_fsspec_registry, view_of

__all__ = ["in_fsspec_registry", "view_of"]
