"""Interrupted training runs."""

from itertools import count

from charrnn.training.job import open_job


def train_until_yield(inputs, overrides, yield_index):
    """Train, then stop and save at the loop's yield number `yield_index`, as a signal would.

    If `yield_index` is None, train to completion.
    """
    yield_counter = count()
    with open_job(inputs, overrides) as job:
        for _ in job.run_steps(lambda: next(yield_counter) == yield_index):
            pass
