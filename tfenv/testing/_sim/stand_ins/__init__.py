"""What replaces the standard library's primitives, and the code that puts it in place."""
