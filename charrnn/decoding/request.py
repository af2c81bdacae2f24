"""A sampling request: the options, validated and resolved against a model."""

import logging
import math
import secrets

from charrnn.config.schema import InputConfig, SamplingConfig
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser
from charrnn.decoding.exclusion import ExclusionIndex
from charrnn.decoding.generator import is_greedy_sampling
from charrnn.errors import InputError, SettingError, format_option
from charrnn.model.metadata import ModelMetadata

DEFAULT_LENGTH = 500
MAX_PROMPT_LENGTH = 4_000_000
_MAX_LISTED_CHARACTERS = 10

_log = logging.getLogger(__name__)


class SampleRequest:
    """What to sample, and the acceptance test, which the sampler and its proposal source share."""

    def __init__(
        self, metadata: ModelMetadata, sampling: SamplingConfig, input_config: InputConfig
    ) -> None:
        self.sampling = sampling
        self.reader = TextReader(metadata.text_format, input_config)
        self.records = RecordParser(metadata.text_format)
        self.stops = [
            self.reader.convert_option_text(stop, format_option("stop")) for stop in sampling.stop
        ]
        self.exclusions: ExclusionIndex | None = None
        if sampling.exclude:
            self.exclusions = ExclusionIndex(sampling.exclude, metadata.text_format, input_config)

        self.count: float = sampling.count or 1
        self.max_length: float = math.inf if sampling.length == -1 else sampling.length or 0
        if sampling.length is None:
            self.max_length = get_default_length(metadata)
        elif sampling.length == -1 and self.records.has_records and sampling.count is None:
            self.count = math.inf
        self.rejects_truncated = self.records.has_records and sampling.length is None
        self.rejects_repeats = sampling.unique or self.exclusions is not None
        # Whether a sample can be rejected after it has begun, so that it cannot be streamed.
        self.needs_complete_samples = self.rejects_repeats or self.rejects_truncated
        has_end = self.records.has_records or self.stops or sampling.match
        self.is_endless = self.max_length == math.inf and not has_end
        if self.is_endless and (self.count > 1 or self.needs_complete_samples):
            raise SettingError(
                f"{format_option('length', -1)} never ends, so it needs {format_option('stop')} "
                f"when used with {format_option('count')}, {format_option('unique', True)} or "
                f"{format_option('exclude')}"
            )

        self.prompt = _read_prompt(sampling, self.reader)
        self.echo = "" if sampling.no_echo else self.prompt  # precedes each sample in the output
        _warn_if_out_of_vocabulary("the prompt", self.prompt, metadata)
        _warn_if_out_of_vocabulary(format_option("stop"), "".join(self.stops), metadata)
        if self.records.has_records and self.records.record_type not in ("line", "file"):
            self.stops.append(self.records.terminator)  # which would otherwise split a record
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self.is_greedy = is_greedy_sampling(sampling)

        self.accepted_count = 0
        self._accepted_texts: set[str] = set()  # filled only for unique sampling
        self._rejects_blank = self.records.has_records and not self.records.trim_record(self.prompt)

    def is_blank(self, text: str) -> bool:
        """Return whether the prompt followed by `text` is a record of only whitespace."""
        return self._rejects_blank and not text.strip(self.records.whitespace)

    def is_repeat(self, text: str) -> bool:
        """Return whether `text` is excluded or, in unique sampling, was already accepted."""
        if self.exclusions and any(
            self.exclusions.contains_record(prefix + text) for prefix in {self.prompt, self.echo}
        ):
            return True
        return self.sampling.unique and self.records.trim_record(text) in self._accepted_texts

    def add_if_new(self, text: str) -> bool:
        """Return whether `text` is not a repeat. If so, it counts as one in unique sampling."""
        if self.is_repeat(text):
            return False
        if self.sampling.unique:
            self._accepted_texts.add(self.records.trim_record(text))
        return True


def get_default_length(metadata: ModelMetadata) -> int:
    """Return the maximum sample length, in characters, when no length is set."""
    return 2 * metadata.longest_record if metadata.text_format.has_records else DEFAULT_LENGTH


def _read_prompt(sampling: SamplingConfig, reader: TextReader) -> str:
    if sampling.prime_file is None:
        return reader.convert_option_text(sampling.prime, format_option("prime"))
    prompt = ""
    # The file may end within a character, as the output of `head -c` does.
    for chunk in reader.read_chunks(sampling.prime_file, allow_truncation=True):
        prompt += chunk
        if len(prompt) > MAX_PROMPT_LENGTH:
            raise InputError(
                f"the prompt in {format_option('prime_file')} exceeds the limit of "
                f"{MAX_PROMPT_LENGTH:,} characters"
            )
    return prompt


def _warn_if_out_of_vocabulary(name: str, text: str, metadata: ModelMetadata) -> None:
    if missing := sorted(set(text) - set(metadata.vocabulary.symbols)):
        listing = ", ".join(map(repr, missing[:_MAX_LISTED_CHARACTERS]))
        if len(missing) > _MAX_LISTED_CHARACTERS:
            listing += " and more"
        _log.warning("%s has characters that are not in the model's vocabulary: %s", name, listing)
