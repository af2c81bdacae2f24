"""Buffering of a stream's items into blocks that are large enough to process as a batch."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from queue import Empty, Queue
from typing import Any

MAX_PREFETCHED_ITEMS = 8
IDLE_TIMEOUT_SECONDS = 0.005


def group_into_blocks[T](
    items: Iterable[T | None], get_size: Callable[[T], int], block_size: int
) -> Iterator[list[T]]:
    """Yield lists of consecutive `items`, each item counting as `get_size(item) + 1`.

    A block is flushed when it reaches `block_size`, at a None item, and before an exception from
    `items` is re-raised.
    """
    block: list[T] = []
    buffered_size = 0
    try:
        for item in items:
            if item is not None:
                block.append(item)
                buffered_size += get_size(item) + 1
            if block and (item is None or buffered_size >= block_size):
                complete_block = block
                block = []
                buffered_size = 0
                yield complete_block
    except Exception:
        if block:
            yield block
        raise
    if block:
        yield block


def prefetch_items[T](items: Iterable[T]) -> Iterator[T | None]:
    """Prefetch `items` on a thread, and yield None whenever the next one is not ready in time.

    None makes `group_into_blocks` flush, so a file fills whole blocks while a line from a slow
    pipe is processed immediately.
    """
    # An entry is an item in a 1-tuple, the producer's exception, or None at the end of the stream.
    queue: Queue[tuple[T] | BaseException | None] = Queue(maxsize=MAX_PREFETCHED_ITEMS)

    def fill_queue() -> None:
        try:
            for item in items:
                queue.put((item,))
            queue.put(None)
        except BaseException as error:
            queue.put(error)

    threading.Thread(target=fill_queue, daemon=True).start()
    while True:
        try:
            entry = queue.get(timeout=IDLE_TIMEOUT_SECONDS)
        except Empty:
            yield None
            entry = queue.get()
        if entry is None:
            return
        if isinstance(entry, BaseException):
            raise entry
        yield entry[0]


def merge_blocks(blocks: Sequence[Any]) -> Any:
    """Concatenate each field of `blocks`, which are named tuples of one type."""
    return blocks[0]._make(list(chain.from_iterable(field)) for field in zip(*blocks, strict=True))
