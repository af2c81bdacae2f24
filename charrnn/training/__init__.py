"""Training. Start with `loop.py`; `job.py` adds the lock, the log and checkpoints to it."""
