"""Lock-free work stealing: idle threads execute chunks of a busy thread's kernel, without Python.

Each thread of a pool has a job slot. The owner publishes a job in its slot and starts on the first
chunk, while idle threads poll all slots and claim other chunks. The owner executes every unclaimed
chunk, so it never waits for a thread to wake. Results depend neither on the number of chunks nor on
which thread executes one.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from charrnn.arrays import Ints, allocate_aligned_zeros
from charrnn.backends.cpu.codegen.gil_handoff import MAX_SPINS
from charrnn.backends.cpu.codegen.jit import Kernel, kernel
from charrnn.backends.cpu.codegen.linking import (
    MAX_ARGUMENT_WORDS,
    call_kernel,
    call_with_words,
    store_arguments,
)
from charrnn.backends.cpu.codegen.registry import register_helper
from charrnn.backends.cpu.runtime import atomics

Chunk = tuple[int, int]  # (chunk index, chunk count)
SINGLE_CHUNK = (0, 1)
# An idle thread spins for a few milliseconds, and periodically yields its core. Waking is slow, and
# may schedule the thread on its waker's core, from which it migrates only if it stays runnable.
MAX_IDLE_SPINS = 8 * MAX_SPINS
SPINS_PER_YIELD = MAX_SPINS // 8
MAX_CHUNKS = 62  # their bitmask must fit in a signed 64-bit word
MIN_FLOPS_PER_CHUNK = 250_000  # handing a chunk to another thread takes about half as long

# Word indices in a job slot. _UNCLAIMED_MASK has a bit set for each unclaimed chunk.
_UNCLAIMED_MASK, _DONE_COUNT, _CHUNK_COUNT, _KERNEL_ADDRESS, _ARGUMENTS = range(5)
_IDLE_COUNT, _YIELD_ADDRESS, _SLEEP_ADDRESS = range(32, 35)  # on a rarely written cache line
_SLOT_WORDS = 48


class _ThreadState(threading.local):
    slot: Ints = np.empty(0, np.int64)  # empty outside a pool


current_thread = _ThreadState()


def allocate_slots(thread_count: int) -> Ints:
    """Return one job slot for each thread, as a (thread_count, words) array."""
    slots = (
        allocate_aligned_zeros(2 * thread_count * _SLOT_WORDS)
        .view(np.int64)
        .reshape(thread_count, -1)
    )
    slots[:, _YIELD_ADDRESS] = atomics.YIELD_ADDRESS
    slots[:, _SLEEP_ADDRESS] = atomics.SLEEP_ADDRESS
    return slots


def parallel_kernel(function: Callable[..., None], *variant: Any) -> Callable[..., None]:
    """Compile `function(chunk, *arguments)` to a kernel whose chunks other threads may steal.

    The result is called as `(flops, *arguments)`, where `flops` estimates the whole job's cost.
    `variant` is as for `Kernel`.
    """
    chunk_kernel = Kernel(function, *variant)

    def launch_kernel(flops: int, *arguments: Any) -> None:
        if flops < 2 * MIN_FLOPS_PER_CHUNK or not len(current_thread.slot):
            chunk_kernel(SINGLE_CHUNK, *arguments)
            return
        specialization, words = chunk_kernel.bind_arguments((SINGLE_CHUNK, *arguments))
        assert len(words) <= 8 * MAX_ARGUMENT_WORDS
        word_array = np.frombuffer(words, np.int64)
        _dispatch_words(current_thread.slot, specialization.address, word_array, flops)

    return launch_kernel


@register_helper
def get_chunk_bounds(chunk: Chunk, item_count: int) -> tuple[int, int]:
    """Return the (start, stop) of `chunk` in an even partition of `item_count` items."""
    return item_count * chunk[0] // chunk[1], item_count * (chunk[0] + 1) // chunk[1]


@register_helper
def dispatch_job(
    slot: Ints, kernel_address: int, arguments: Any, flops: int, preferred_chunk_count: int
) -> None:
    """Call the kernel at `kernel_address` with `(chunk, *arguments)` for every chunk.

    `slot` is the calling thread's job slot, or empty to run serially. The job can be split into
    `preferred_chunk_count` chunks at no extra cost.
    """
    chunk_count = _count_chunks(slot, flops, preferred_chunk_count) if len(slot) else 1
    if chunk_count == 1:
        call_kernel(kernel_address, (SINGLE_CHUNK, arguments))
    else:
        store_arguments(slot[_ARGUMENTS:], (SINGLE_CHUNK, arguments))
        _run_job(slot, kernel_address, chunk_count)


@kernel
def _dispatch_words(slot: Ints, kernel_address: int, words: Ints, flops: int) -> None:
    """Do the same as `dispatch_job`, for argument `words` that Python has marshalled."""
    for n in range(len(words)):
        slot[_ARGUMENTS + n] = words[n]
    _run_job(slot, kernel_address, _count_chunks(slot, flops, flops // (32 * MIN_FLOPS_PER_CHUNK)))


@register_helper
def _count_chunks(slot: Ints, flops: int, preferred_count: int) -> int:
    """Return a multiple of the number of available threads.

    Extra chunks, up to about `preferred_count`, let threads that become idle later take part.
    """
    max_count = max(1, min(flops // MIN_FLOPS_PER_CHUNK, MAX_CHUNKS))
    thread_count = min(max_count, 1 + atomics.load_acquire(slot, _IDLE_COUNT))
    return thread_count * min(
        (max(1, preferred_count) + thread_count - 1) // thread_count, max_count // thread_count
    )


@register_helper
def _run_job(slot: Ints, kernel_address: int, chunk_count: int) -> None:
    """Publish the job whose arguments are in `slot`, take part in it, and wait for all chunks."""
    slot[_DONE_COUNT] = 1  # chunk 0 is reserved for the owner, so it is counted in advance
    slot[_CHUNK_COUNT] = chunk_count
    slot[_KERNEL_ADDRESS] = kernel_address
    atomics.store_release(slot, _UNCLAIMED_MASK, (1 << chunk_count) - 2)
    call_with_words(kernel_address, (0, chunk_count), slot[_ARGUMENTS:])
    _claim_chunks(slot, 1)
    spin_count = 0
    while atomics.load_acquire(slot, _DONE_COUNT) < chunk_count:
        atomics.pause_cpu(spin_count := spin_count + 1)
        if spin_count > MAX_SPINS:  # a thief may have been preempted, so release this core
            atomics.yield_cpu(slot[_SLEEP_ADDRESS])


@register_helper
def _claim_chunks(slot: Ints, chunk_index: int) -> None:
    """Claim and execute chunks until none remain, scanning cyclically from `chunk_index`.

    A thread that always starts at the same index keeps that chunk's data in its cache.
    """
    while atomics.load_acquire(slot, _UNCLAIMED_MASK):  # Numba cannot type a := here
        unclaimed = atomics.load_acquire(slot, _UNCLAIMED_MASK)
        if not unclaimed >> chunk_index:
            chunk_index = 0
        bit = 1 << chunk_index
        if unclaimed & bit and atomics.fetch_and(slot, _UNCLAIMED_MASK, ~bit) & bit:
            call_with_words(
                slot[_KERNEL_ADDRESS], (chunk_index, slot[_CHUNK_COUNT]), slot[_ARGUMENTS:]
            )
            atomics.atomic_add(slot, _DONE_COUNT, 1)
        chunk_index += 1


@kernel
def steal_until_changed(counter: Ints, last_value: int, slots: Ints, thread_index: int) -> None:
    """Steal chunks from other threads' `slots` while `counter[0]` equals `last_value`.

    It also returns after `MAX_IDLE_SPINS` consecutive spins without work.
    """
    for slot in slots:
        atomics.atomic_add(slot, _IDLE_COUNT, 1)
    spin_count = 0
    while spin_count < MAX_IDLE_SPINS and atomics.load_acquire(counter, 0) == last_value:
        for distance in range(1, len(slots)):
            slot = slots[thread_index - distance]
            if atomics.load_acquire(slot, _UNCLAIMED_MASK):
                _claim_chunks(slot, slot[_CHUNK_COUNT] * distance // len(slots))
                spin_count = 0
        atomics.pause_cpu(spin_count := spin_count + 1)
        if spin_count % SPINS_PER_YIELD == 0:
            atomics.yield_cpu(slots[thread_index, _YIELD_ADDRESS])
    for slot in slots:
        atomics.atomic_add(slot, _IDLE_COUNT, -1)
