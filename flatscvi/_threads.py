"""Sharing independent pieces of work among the cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


def in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item], n: int) -> Iterator[Result]:
    """Map a function over ``n`` items, in order and without gradients, on as many cores as PyTorch uses.

    Operations that fit in the cache gain little from being split, so each core takes whole items instead.
    """
    n_cores = torch.get_num_threads()
    n_threads = max(1, min(n, n_cores))
    try:
        with ThreadPoolExecutor(n_threads, initializer=torch.set_num_threads, initargs=(n_cores // n_threads,)) as pool:
            yield from pool.map(torch.no_grad()(function), items, buffersize=2 * n_threads)
    finally:
        torch.set_num_threads(n_cores)  # or threads that start later would take the workers' number
