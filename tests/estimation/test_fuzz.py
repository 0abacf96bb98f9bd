"""Any input gives a valid fit or a diagnosis, and a known share of the generated inputs is fitted."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.internal.conjecture import providers
from reference import draw

import conegauss as cg

fuzz = settings(
    max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
small = st.integers(-3, 3).map(float)
numbers = st.one_of(small, st.floats(-10, 10), st.floats(), st.just(np.nan))
structures = st.sampled_from(
    [
        None,
        cg.Correlation(),
        cg.Toeplitz(),
        cg.Toeplitz(bandwidth=1),
        cg.CompoundSymmetry(),
        cg.Tree("((0,1),2);"),
        cg.Pattern([[1, 1, 0], [1, 1, 1], [0, 1, 1]]),
        cg.Linear([np.eye(3), np.ones((3, 3)), np.diag([1, 0, -1])], nonnegative=True),
        cg.Toeplitz() & cg.Correlation(),
    ]
)


@pytest.fixture(autouse=True)
def disable_source_constants(monkeypatch):
    # Hypothesis also draws literals from imported modules, so the examples would depend on which tests ran before.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


def check(is_extreme=False, **arguments):
    """Return the name of the outcome. A solver may fail only on numbers of extreme magnitude."""
    try:
        fit = cg.fit(**arguments, starts=3)
    except cg.ConegaussError as error:
        assert is_extreme or not isinstance(error, cg.SolverError)
        return type(error).__name__
    assert np.array_equal(fit.covariance, fit.covariance.conj().T)
    assert np.isfinite(np.linalg.cholesky(fit.covariance)).all() and np.isfinite(fit.objective)
    assert fit.certificate.violation < 1e-6
    assert fit.optimality in fit.summary()
    assert all(np.isfinite(dual).all() for dual in fit.duals)
    with suppress(cg.InputError):
        assert np.isfinite(fit.standard_errors).all() or fit.certificate.active
    with suppress(cg.InputError):
        assert fit.lower_bound <= fit.objective + 1e-9 * (1 + abs(fit.objective))
    return "Fit"


def has_extreme_value(values):
    magnitudes = np.abs(np.nan_to_num(np.asarray(values, float)))
    return bool(((magnitudes > 1e3) | ((magnitudes > 0) & (magnitudes < 1e-3))).any())


def count_outcomes(function, *strategies):
    outcomes = Counter()

    @fuzz
    @given(st.tuples(*strategies))
    def run(arguments):
        outcomes[function(*arguments)] += 1

    run()
    return outcomes


@fuzz
@given(st.one_of(st.text("(),;:'[] ab1.e-", max_size=24), st.text(max_size=12)))
def test_newick_text(text):
    with suppress(cg.InputError):
        tree = cg.Tree(text)
        d = len(tree.leaves)
        fit = cg.fit(draw(np.eye(d) + 1, 4 * d), tree, labels=tree.leaves)
        assert cg.Tree(fit.newick).topology == tree.topology


def test_arrays_of_any_shape():
    shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4) | st.just((3, 3)) | st.just((6, 3))

    def check_array(array, structure, role):
        if role == "gram" and array.ndim == 2:
            with np.errstate(all="ignore"):
                array = array.T @ array + np.eye(array.shape[1])
        return check(has_extreme_value(array), structure=structure, **{"data" if role == "data" else "cov": array})

    elements = st.sampled_from([small, numbers]).flatmap(lambda kind: arrays(float, shapes, elements=kind))
    outcomes = count_outcomes(check_array, elements, structures, st.sampled_from(["gram", "data", "cov"]))
    assert outcomes["Fit"] >= 15 and outcomes["InputError"] >= 15, outcomes


def test_small_tables():
    tables = st.sampled_from([small, small | st.just(np.nan), numbers]).flatmap(
        lambda elements: arrays(float, st.tuples(st.integers(1, 7), st.just(3)), elements=elements, fill=st.nothing())
    )
    outcomes = count_outcomes(
        lambda table, structure, options: check(has_extreme_value(table), data=table, structure=structure, **options),
        tables,
        structures,
        st.sampled_from([{}, {"assume_centered": True}, {"reml": True}]),
    )
    assert outcomes["Fit"] >= 25, outcomes


CONSTRAINT_FORMS = [
    lambda C, i, j, b: C[i, j] == b,
    lambda C, i, j, b: C[i, j] >= b,
    lambda C, i, j, b: b * C[i, i] <= C[i, j],
    lambda C, i, j, b: C.trace() <= b,
    lambda C, i, j, b: C.sum(axis=0) == b,
    lambda C, i, j, b: C >> np.diag([b] * 3),
    lambda C, i, j, b: C << np.diag([b] * 3),
    lambda C, i, j, b: cg.norm(C - np.eye(3)) <= b,
    lambda C, i, j, b: cg.norm(C - np.eye(3), 2) <= b,
]
INVALID_FORMS = [
    lambda C, i, j, b: C @ C == 1,
    lambda C, i, j, b: C[0],
    lambda C, i, j, b: True,
    lambda C, i, j, b: C["x", 0] >= 0,
    lambda C, i, j, b: C[3, j] >= 0,
]


def check_constraints(terms, structure, n):
    return check(
        has_extreme_value([bound for *_, bound in terms]),
        data=draw(np.eye(3) + 0.5, n),
        structure=structure,
        constraints=lambda C: [form(C, *arguments) for form, *arguments in terms],
    )


def make_terms(forms, bounds):
    return st.lists(
        st.tuples(st.sampled_from(forms), st.integers(-1, 2), st.integers(-1, 2), bounds), min_size=1, max_size=3
    )


def test_valid_constraints():
    terms = make_terms(CONSTRAINT_FORMS, st.sampled_from([1.0, 2.0, 0.5, 3.5, 0.0, -0.5]))
    outcomes = count_outcomes(check_constraints, terms, structures, st.sampled_from([12, 2]))
    assert outcomes["Fit"] >= 35 and outcomes["InfeasibleError"] >= 10 and not outcomes["InputError"], outcomes


def test_invalid_and_extreme_constraints():
    terms = make_terms(CONSTRAINT_FORMS + INVALID_FORMS, small | numbers)
    outcomes = count_outcomes(check_constraints, terms, structures, st.sampled_from([12, 2]))
    assert outcomes["Fit"] >= 5 and outcomes["InputError"] >= 15, outcomes
