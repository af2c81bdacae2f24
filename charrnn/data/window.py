"""Teacher forcing: each step's input is the previous target, whatever the model predicted."""

from typing import Any, NamedTuple

import numpy as np

from charrnn.arrays import Bools, Ints
from charrnn.data.vocabulary import Vocabulary

PADDING = -1


class Window(NamedTuple):
    """A batch of B rows of text over T time steps. Every field has shape (T, B)."""

    inputs: Ints  # the id of the symbol before each target
    targets: Ints  # PADDING where there is nothing to predict
    resets: Bools  # True where the recurrent state is reset to zero

    def select(self, index: Any) -> "Window":
        return Window(self.inputs[index], self.targets[index], self.resets[index])

    def shard(self, rows: slice) -> "Window":
        return self.select(np.s_[:, rows])


def build_window(targets: Ints, previous: Any, starts: Bools, vocabulary: Vocabulary) -> Window:
    """Shift `targets` (T, B) by one step to get the inputs. `previous` (B,) is the first input.

    The state is reset where `starts` (T, B) is True, and after the end symbol of a record.
    """
    inputs = np.roll(targets, 1, axis=0)
    inputs[:1] = previous
    end_id = PADDING if vocabulary.end_id is None else vocabulary.end_id  # None compares slowly
    resets = starts | (inputs == end_id)
    return Window(np.where(resets, vocabulary.start_id, inputs), targets, resets)
