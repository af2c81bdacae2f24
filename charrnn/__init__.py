"""Character-level recurrent networks that generate, score, classify, tag and translate text.

Sizes, throughout the package: T time steps in a sequence, B rows in a batch, N = T * B tokens,
V vocabulary size, E embedding size, H hidden units, L layers, G gates, S state vectors.
"""

import logging
import time
from typing import TYPE_CHECKING, Any

from charrnn import forking as forking
from charrnn.errors import (
    CharRNNError,
    DivergedError,
    InputError,
    ModelFileError,
    OutputError,
    SettingError,
)
from charrnn.version import __version__ as __version__

if TYPE_CHECKING:
    from charrnn.api import (
        END,
        UNKNOWN,
        Classifier,
        InMemory,
        LanguageModel,
        Regressor,
        State,
        Tagger,
        Translator,
        WordTagger,
        load,
        train,
    )

__all__ = [
    "END",
    "UNKNOWN",
    "CharRNNError",
    "Classifier",
    "DivergedError",
    "InMemory",
    "InputError",
    "LanguageModel",
    "ModelFileError",
    "OutputError",
    "Regressor",
    "SettingError",
    "State",
    "Tagger",
    "Translator",
    "WordTagger",
    "load",
    "train",
]

IMPORTED_AT = time.monotonic()  # approximates the process's start, for a command's time budget

# Notes and warnings are log records. Only the command line installs a handler that prints them.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Import the API on first access to `name`, so that importing the package is fast."""
    if name not in __all__:
        raise AttributeError(f"module 'charrnn' has no attribute {name!r}")
    from charrnn import api

    return getattr(api, name)
