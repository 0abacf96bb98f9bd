"""Timings of conegauss and its peers. Run `python -m benchmarks --help` in the checkout."""

import os

# Read once by NumPy, R and the solvers when they load, so it has to come first.
for _library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMBA"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
# An installed package has its bytecode cached, so a new interpreter is not to be timed compiling it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
