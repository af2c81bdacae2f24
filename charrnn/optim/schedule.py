"""Schedules: the learning rate (warm-up, plateau, linear decay) and scheduled sampling."""

WARMUP_STEPS = 20
# Of the run's steps. With a higher peak rate, 0.9 gains only about 0.004 nats, and it would change
# the schedule of runs that are resumed.
DECAY_FRACTION = 0.6
MIN_RATE_FRACTION = 0.01  # of the peak learning rate, at the end of the decay
# Scheduled sampling ramps up over this fraction of the run: an untrained model samples noise.
SAMPLING_RAMP_FRACTION = 0.5


def compute_rate_fraction(step: int, total_steps: int, warmup_start: int = 0) -> float:
    """Return the fraction of the peak learning rate at `step`, from 1 to `total_steps`.

    The warm-up begins after step `warmup_start`, and takes at most a fifth of the remaining steps.
    """
    warmup_steps = min(WARMUP_STEPS, (total_steps - warmup_start) / 5)
    decay = (1 - (step - 1) / total_steps) / DECAY_FRACTION
    return min((step - warmup_start) / warmup_steps, 1.0, max(decay, MIN_RATE_FRACTION))


def compute_sampling_probability(step: int, total_steps: int, max_probability: float) -> float:
    """Return the probability that scheduled sampling replaces an input at `step`."""
    return max_probability * min(1.0, step / (SAMPLING_RAMP_FRACTION * total_steps))
