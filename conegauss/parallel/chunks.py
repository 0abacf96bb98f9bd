"""Running a job over a list in chunks that do not depend on the workers."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from math import ceil
from numbers import Real
from typing import Any

from conegauss.errors import InputError

# Fits are stacked up to this many matrix entries, past which stacking saves nothing.
MAX_CHUNK_ENTRIES = 2**17
MAX_CHUNK_SIZE = 512
# Enough chunks to keep several workers busy and the progress bar moving.
MIN_CHUNK_COUNT = 16
SECONDS_BEFORE_BAR = 1.0


def run_in_chunks[Result](
    job: Callable[[Sequence[Any]], list[Result]],
    items: Sequence[Any],
    dimension: int,
    n_jobs: int | None,
    progress: bool | None,
    shortcut: Callable[[Sequence[Any]], Sequence[Result | None]] | None = None,
) -> list[Result]:
    """Return the results of `job` on consecutive chunks of `items`, concatenated. `dimension` is their largest d.

    A `shortcut` is tried first. It is cheap for each item, so it takes larger chunks, and `job` gets the items for
    which it returns None.
    """
    import joblib
    from tqdm import tqdm

    if n_jobs is not None and not (isinstance(n_jobs, Real) and n_jobs and float(n_jobs).is_integer()):
        raise InputError(f"n_jobs must be a number of workers, or -1 for all cores, not {n_jobs!r}")
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    pool = joblib.Parallel(n_jobs and int(n_jobs), return_as="generator" if streams else "list")
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    bar = tqdm(total=len(items), unit="fit", delay=SECONDS_BEFORE_BAR, leave=False, disable=not progress)
    max_size = max(1, min(MAX_CHUNK_ENTRIES // dimension**2, MAX_CHUNK_SIZE))
    results: list[Any] = [None] * len(items)
    # Workers that are threads share this process's limit, so it must outlast all of them.
    with bar, _get_thread_pools().limit(limits=1):
        for function, min_chunk_count in ((shortcut, 1), (job, MIN_CHUNK_COUNT)):
            pending = [index for index, result in enumerate(results) if result is None]
            if function is None or not pending:
                continue
            size = ceil(len(pending) / max(ceil(len(pending) / max_size), min_chunk_count))
            chunks = [pending[k : k + size] for k in range(0, len(pending), size)]
            tasks = (joblib.delayed(_run_on_one_thread)(function, [items[k] for k in chunk]) for chunk in chunks)
            for chunk, outcomes in zip(chunks, pool(tasks), strict=True):
                for index, outcome in zip(chunk, outcomes, strict=True):
                    results[index] = outcome
                bar.update(sum(outcome is not None for outcome in outcomes))
    return results


def _run_on_one_thread[Result](job: Callable[[Sequence[Any]], Result], chunk: Sequence[Any]) -> Result:
    """BLAS rounds differently on more threads, and joblib shares out threads by the number of workers."""
    with _get_thread_pools().limit(limits=1):
        return job(chunk)


@cache
def _get_thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
