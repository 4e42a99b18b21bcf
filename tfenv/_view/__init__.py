"""The fsspec view of an Env."""

from tfenv._view.classes import view_of
from tfenv._view.fsspec_registry import in_fsspec_registry

__all__ = ["in_fsspec_registry", "view_of"]
