"""Helpers that extract a report's data, and supply its input."""

import json
import logging
import os
import re
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import charrnn
from tests.support.files import SHAKESPEARE_TEXT


@cache
def get_ngram_model():
    """Return a small language model with an n-gram table."""
    sizes = {"layers": 2, "hidden": 9, "embedding": 6, "ngram_order": 4}
    return charrnn.train(
        text=SHAKESPEARE_TEXT[2000:22000], cell="lstm", **sizes, steps=60, threads=1
    )


def parse_report_data(html):
    """Return the JSON data that is embedded in the page `html`."""
    return json.loads(re.search(r'application/json">(.*?)</script>', html)[1])


def read_report_data(path):
    return parse_report_data(Path(path).read_text("utf-8"))


@contextmanager
def pipe_to_stdin(content, waits_for_warning=False):
    """Make standard input a pipe that holds `content`, at once or after `inspect` warns."""
    read_descriptor, write_descriptor = os.pipe()
    is_released = threading.Event()
    logger = logging.getLogger("charrnn.cli.inspect")

    def release_writer(record):
        is_released.set()
        return True

    def write_content():
        is_released.wait(30 if waits_for_warning else 0)
        with open(write_descriptor, "w", encoding="utf-8") as pipe:
            pipe.write(content)

    original_stdin = os.dup(0)
    os.dup2(read_descriptor, 0)
    logger.addFilter(release_writer)
    (writer := threading.Thread(target=write_content)).start()
    try:
        yield
    finally:
        is_released.set()
        writer.join(30)
        logger.removeFilter(release_writer)
        os.dup2(original_stdin, 0)
        os.close(original_stdin)
        os.close(read_descriptor)
