"""The interface between the sampler's accept/reject loop and the sources of its candidates."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from charrnn.decoding.request import SampleRequest
from charrnn.errors import format_option


class Status(Enum):
    """How a proposed text ends."""

    PARTIAL = auto()  # the next proposal continues it, and the sample can no longer be rejected
    FINISHED = auto()  # at the end token or a stop string
    TRUNCATED = auto()  # at the length limit
    FULL_LENGTH = auto()  # at the length limit, but as a complete match of the pattern
    EXCLUDED = auto()  # in excluded text that could not be filtered out


Proposal = tuple[str, Status]  # the text excludes the prompt


class ProposalSource(ABC):
    """Proposes candidate samples for `request`."""

    label: int | None = None  # the label id of the latest proposal, if the model has labels
    # False for a source that detects its own exhaustion, so that no rejection limit applies.
    is_retry_limited = True

    def __init__(self, request: SampleRequest) -> None:
        self.request = request

    @abstractmethod
    def iter_batches(self) -> Iterator[Iterable[Proposal]]:
        """Yield batches of proposals, in output order. The sampler flushes output after each.

        The sampler updates `request.accepted_count` before it takes the next proposal, so a lazy
        batch can tell whether its previous proposal was accepted.
        """

    def count_generated_characters(self, text: str) -> int:
        """Return how many characters were generated to obtain `text`, the latest proposal."""
        return len(text)

    def format_failure_reason(self) -> str:
        """Return why no further proposal was accepted, with advice."""
        return (
            "all further candidates were blank, duplicated or excluded; raise "
            f"{format_option('temperature')} or lower {format_option('count')}"
        )
