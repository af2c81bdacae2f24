"""The reference back end, in NumPy: slow, but it compiles nothing, so a debugger can step in."""
