"""The thread pool, work stealing within a kernel, and the replay of recorded kernel calls."""
