"""`Env.copy_tree`: what the source holds, where each file may go, and the copying between them."""

from tfenv.fs._transfer.engine import copy_tree

__all__ = ["copy_tree"]
