"""The memory limit, checked before anything large is built."""

import os
from string.templatelib import Template

from conegauss.errors import InputError

DEFAULT_GIGABYTES = 4.0


def get_memory_limit() -> float:
    """Return the limit, in bytes, on the estimated memory of one job."""
    text = os.environ.get("CONEGAUSS_MEMORY_GB", DEFAULT_GIGABYTES)
    try:
        return float(text) * 1e9
    except ValueError:
        raise InputError(f"CONEGAUSS_MEMORY_GB is {text!r}; set it to a number of gigabytes") from None


def check_memory(size: float, job: str, remedy: str | Template) -> None:
    """Refuse `job` if its estimated `size` in bytes is past the limit, naming the route that works."""
    if size > 1e6 and size > (limit := get_memory_limit()):
        raise InputError(
            t"{job} would need about {size / 1e9:.3g} GB, past the limit of {limit / 1e9:.3g} GB; "
            t"{remedy}, or raise the limit with CONEGAUSS_MEMORY_GB"
        )
