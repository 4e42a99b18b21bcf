"""The one engine that moves data, under every call and command that copies or moves.

1. A copy is one whole version of its source (`files`).
2. A move deletes only the version that it has carried (`removal`).
3. No two sources share a destination, and none is overwritten before its turn (`plans`, `targets`).
4. Nothing is left out in silence (`sources`, `failures`).
5. Attributes travel (`files`, `disks`).
6. A file is skipped only if it is known to be the same (`sameness`).
"""
