"""Reference cases and independent formulas shared by the tests."""

import json
from pathlib import Path

import numpy as np

import conegauss as cg

CASES = Path(__file__).parent / "cases"
NAMES = sorted(path.stem for path in CASES.glob("*.json"))
SEVERAL_MINIMA = ["correlation_cars", "correlation_interest_rates", "correlation_setosa"]

# The source covariance of Pham (2021), section 4.2.2.
REPORT_CORRELATION = np.array(
    [
        [1.0, 0.08, -0.48, -0.04, -0.18, -0.32],
        [0.08, 1.0, 0.02, -0.08, 0.38, 0.1],
        [-0.48, 0.02, 1.0, -0.03, 0.44, -0.1],
        [-0.04, -0.08, -0.03, 1.0, -0.27, -0.14],
        [-0.18, 0.38, 0.44, -0.27, 1.0, -0.2],
        [-0.32, 0.1, -0.1, -0.14, -0.2, 1.0],
    ]
)


def draw(covariance, n, seed=0):
    """n zero-mean Gaussian rows; circular complex ones if the covariance is complex."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((n, len(covariance)))
    if np.iscomplexobj(covariance):
        noise = (noise + 1j * rng.standard_normal(noise.shape)) / np.sqrt(2)
    return noise @ np.linalg.cholesky(covariance).T


def objective(covariance, S):
    return np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, S)).real


def entry_error(estimate, expected):
    """The largest difference, relative to sqrt(Σii Σjj)."""
    root = np.sqrt(np.diag(expected).real)
    return np.abs((estimate - np.asarray(expected)) / np.outer(root, root)).max()


def load_case(name):
    """The case as stored, and the keyword arguments that make `cg.fit` solve it."""
    case = json.loads((CASES / f"{name}.json").read_text())
    fields = dict(case["structure"])
    structure = {
        "correlation": cg.Correlation,
        "toeplitz": cg.Toeplitz,
        "compound_symmetry": cg.CompoundSymmetry,
        "pattern": cg.Pattern,
        "tree": cg.Tree,
        "linear": cg.Linear,
    }[fields.pop("kind")](**fields)
    arguments = {"cov": np.array(case["sample_covariance"]), "n": case["n"], "labels": case["labels"]}
    if bounds := case.get("bounds"):
        arguments["constraints"] = lambda C: [
            *(C[b["i"], b["j"]] >= b["lower"] for b in bounds if b["lower"] is not None),
            *(C[b["i"], b["j"]] <= b["upper"] for b in bounds if b["upper"] is not None),
        ]
    return case, {**arguments, "structure": structure}
