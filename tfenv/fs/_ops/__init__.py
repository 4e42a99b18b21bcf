"""Operations that are written once, over the `FileSystem` interface."""
