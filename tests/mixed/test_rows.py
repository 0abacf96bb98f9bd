"""Groups, weights, long tables and per-row covariances, through every interface."""

import pickle

import numpy as np
import pandas as pd
import pytest
from mixed_problems import compute_dense_log_likelihood, draw_growth, draw_noise, draw_rows, draw_tree
from scipy import optimize, stats

import conegauss as cg
from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.data.observations import read_observations
from conegauss.structures import DataLayout, newick

SLOPES = cg.RandomEffects("1 + time") + cg.Identity()


def make_table(seed=0, n=25):
    rng = np.random.default_rng(seed)
    rows, design = draw_growth(rng, n)
    subjects = np.repeat(np.arange(n), rows.shape[1])
    table = pd.DataFrame({"id": subjects, "time": design[..., 1].ravel(), "y": rows.ravel()})
    return table.assign(arm=np.where(subjects % 2, "drug", "control"), count=1 + subjects % 3)


def convert_table(table, formula="1 + time"):
    return cg.repeated_measures(table, "id", None, "y", formula)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("kind", ["affine", "nonlinear", "shared"])
def test_model_derivatives_match_finite_differences(kind, has_groups, is_complex):
    rng, n, d = np.random.default_rng(0), 6, 4
    loadings = draw_noise(rng, (d, 3) if kind == "shared" else (n, d, 3), is_complex)
    structure = cg.RandomEffects(loadings, cg.Autoregressive() if kind == "nonlinear" else None)
    observations = read_observations(
        draw_noise(rng, (n, d), is_complex), groups=np.arange(n) % 2 if has_groups else None
    )
    model = build_constrained_model(structure, None, DataLayout(observations.labels, is_complex, observations)).model
    theta, steps = rng.uniform(0.2, 0.6, model.parameter_count), 1e-6 * np.eye(model.parameter_count)
    basis = (model.compute_matrix(theta + steps) - model.compute_matrix(theta - steps)) / 2e-6
    left, right = (x + x.conj().mT for x in draw_noise(rng, (2, *model.matrix_shape), is_complex))
    jacobian, flat = model.linearize(theta), basis.reshape(len(basis), -1, d, d)
    np.testing.assert_allclose(jacobian.basis.toarray().T, basis.reshape(len(basis), -1), atol=1e-7)
    np.testing.assert_allclose(jacobian.apply_adjoint(left), [np.vdot(left, b).real for b in basis], atol=1e-6)
    gram = np.einsum("kmij,lmji->kl", left @ flat, right @ flat).real
    np.testing.assert_allclose(jacobian.compute_gram(left, right), gram, atol=1e-5)
    changes = [
        model.linearize(theta + s).apply_adjoint(left) - model.linearize(theta - s).apply_adjoint(left) for s in steps
    ]
    np.testing.assert_allclose(model.contract_hessian(theta, left), np.array(changes) / 2e-6, atol=1e-5)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("kind", ["complete", "missing", "design", "groups", "slopes"])
def test_whole_weights_equal_repeated_rows(kind, reml, is_complex):
    rng = np.random.default_rng(1)
    (rows, design), counts = draw_growth(rng, 40, 3, is_complex), rng.integers(0, 4, 40)
    rows = np.nan_to_num(rows) if kind == "complete" else rows

    def fit_rows(indices, weights=None):
        structure = cg.RandomEffects(design[indices]) + cg.Identity() if kind == "slopes" else cg.Toeplitz()
        options = {"design": design[indices]} if kind in ("design", "slopes") else {}
        groups = indices % 2 if kind == "groups" else None
        return cg.fit(rows[indices], structure, reml=reml, groups=groups, weights=weights, starts=1, **options)

    weighted, repeated = fit_rows(np.arange(40), counts), fit_rows(np.arange(40).repeat(counts))
    assert (weighted.n, weighted.values_used) == (repeated.n, repeated.values_used)
    for name in (
        "parameters",
        "log_likelihood",
        "bic",
        "coefficients",
        "coefficient_covariance",
        "parameter_standard_errors",
    ):
        np.testing.assert_allclose(getattr(weighted, name), getattr(repeated, name), 1e-6, 1e-8)


def test_fractional_weights_and_sample_size():
    rng = np.random.default_rng(0)
    rows, weights = rng.standard_normal((20, 3)), rng.uniform(0, 2, 20)
    fit = cg.fit(rows, weights=weights)
    np.testing.assert_allclose(fit.covariance, np.cov(rows.T, aweights=weights, bias=True))
    assert fit.log_likelihood == pytest.approx(
        weights @ stats.multivariate_normal(fit.mean, fit.covariance).logpdf(rows)
    )
    assert cg.fit(cov=fit.covariance, n=weights.sum()).log_likelihood == pytest.approx(fit.log_likelihood)
    assert f"20 samples of total weight {weights.sum():g}" in fit.summary()


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize(
    "structure",
    [cg.Unstructured(), cg.Toeplitz() & cg.Correlation(), cg.Autoregressive(), cg.Factor(2), cg.Fixed(np.eye(6))],
    ids=repr,
)
def test_groups_without_design_equal_separate_fits(structure, reml):
    rng = np.random.default_rng(2)
    rows, groups = rng.standard_normal((120, 2)) @ rng.standard_normal((2, 6)) / 2, rng.choice([7, 3], 120)
    rows += rng.standard_normal(rows.shape) * 0.7 + groups[:, None]
    rows[np.flatnonzero(groups == 3)[:9], 1] = np.nan
    fit = cg.fit(rows, structure, groups=groups, reml=reml, starts=2)
    parts = {label: cg.fit(rows[groups == label], structure, reml=reml, starts=2) for label in (3, 7)}
    assert list(fit.covariances) == list(parts) and not hasattr(fit, "covariance") and not hasattr(fit, "mean")
    assert fit.log_likelihood == pytest.approx(sum(part.log_likelihood for part in parts.values()), abs=1e-7)
    assert fit.parameter_count == sum(part.parameter_count for part in parts.values())
    assert fit.certificate.stationarity < 1e-6 and "in 2 groups" in fit.summary() and "3: 0" in fit.coefficient_names
    for label, part in parts.items():
        members = groups == label
        np.testing.assert_allclose(fit.covariances[label], part.covariance, atol=1e-6)
        np.testing.assert_allclose(fit.means[label], part.mean, atol=1e-6)
        np.testing.assert_allclose(fit.impute(rows, groups=groups)[members], part.impute(rows[members]), atol=1e-6)
        np.testing.assert_allclose(
            fit.score_samples(rows, groups=groups)[members], part.score_samples(rows[members]), 1e-5
        )


def test_group_proofs_and_errors_name_the_group():
    rows, groups = np.random.default_rng(0).standard_normal((20, 3)), ["a"] * 17 + ["b"] * 3
    assert cg.fit(rows, cg.Diagonal(), groups=groups).optimality == "global"
    with pytest.raises(cg.UnboundedError, match="in group 'b'"):
        cg.fit(rows, groups=groups)
    rows[17:, 0] = np.nan
    with pytest.raises(cg.InputError, match=r"in group 'b', the data do not identify var\(0\)"):
        cg.fit(rows, cg.Diagonal(), groups=groups)


@pytest.mark.parametrize("residual", [cg.Identity(), cg.Autoregressive()], ids=repr)
def test_grouped_random_effects_maximise_dense_likelihood(residual):
    data, design = convert_table(make_table(n=40))
    fit = cg.fit(data, cg.RandomEffects("1") + residual, design=design, groups="arm", reml=True, starts=1)
    rows, matrix, model = data.to_numpy(), np.nan_to_num(design), fit._estimate.constrained.model

    def evaluate(theta):
        return -compute_dense_log_likelihood(rows, model.compute_matrix(theta)[model.row_index], matrix, True)

    assert -evaluate(fit.parameters) == pytest.approx(fit.log_likelihood, abs=1e-8)
    assert fit.parameter_names[0] == "control: var(Intercept)" and fit.random_effects.shape == (40, 1)
    polished = optimize.minimize(evaluate, fit.parameters, bounds=np.transpose(model.bounds), options={"maxiter": 3})
    assert polished.fun > -fit.log_likelihood - 1e-7


def test_formula_and_column_names_equal_arrays():
    table = make_table().sample(frac=1, random_state=0)
    data, design = convert_table(table)
    subjects = table.groupby("id")[["arm", "count"]].first()
    by_name = cg.fit(data, SLOPES, design=design, groups="arm", weights="count", starts=1)
    structure = cg.RandomEffects(np.asarray(design)) + cg.Identity()
    by_array = cg.fit(data, structure, design=design, groups=subjects["arm"], weights=subjects["count"], starts=1)
    np.testing.assert_allclose(by_name.parameters, by_array.parameters, 1e-6, 1e-8)


def test_table_follows_sorted_subset_and_pickled_data():
    table = make_table()
    data, design = pickle.loads(pickle.dumps(convert_table(table)))
    fit = cg.fit(data.iloc[:4:-1], SLOPES, design=design)
    subset, subset_design = convert_table(table[table["id"] > 4])
    expected = cg.fit(subset, SLOPES, design=subset_design)
    np.testing.assert_allclose(fit.parameters, expected.parameters, 1e-6)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).random_effects[::-1], expected.random_effects)


def test_planned_visits_share_one_matrix_and_need_no_design():
    table = make_table().assign(time=np.tile([0, 1, 2, 4, 8], 25))
    data, _ = cg.repeated_measures(table, "id", "time", "y")
    times = np.column_stack([np.ones(5), [0, 1, 2, 4, 8]])
    expected = cg.fit(data.to_numpy(), cg.RandomEffects(times) + cg.Identity(), starts=1)
    np.testing.assert_allclose(cg.fit(data, SLOPES, starts=1).covariance, expected.covariance, 1e-6)
    assert list(cg.fit(data[::-1], cg.Toeplitz(), groups="arm", starts=1).covariances) == ["control", "drug"]
    with pytest.raises(cg.InputError, match="needs a long table"):
        cg.fit(data[::-1].reset_index(drop=True), groups="arm")


def test_new_subjects_use_the_fitted_coding():
    table = make_table()
    formula, center = "arm + center(time)", table.dropna()["time"].mean()
    data, design = convert_table(table, formula)
    fit = cg.fit(data, cg.RandomEffects("1 + center(time)") + cg.Identity(), design=design)
    new = pd.DataFrame({"id": "new", "arm": "drug", "time": np.arange(7.0), "y": [1, 2, np.nan, 5, 5, 7, np.nan]})
    loadings, seen = np.column_stack([np.ones(7), new["time"] - center]), new["y"].notna().to_numpy()
    covariance = loadings @ fit.components["RandomEffects.G"] @ loadings.T + fit.parameters[-1] * np.eye(7)
    mean = fit.coefficients[:2].sum() + fit.coefficients[2] * loadings[:, 1]
    arguments, values = convert_table(new, formula), new["y"][seen].to_numpy()
    assert fit.score(*arguments) == pytest.approx(
        stats.multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(values)
    )
    expected = mean + covariance[:, seen] @ np.linalg.solve(covariance[seen][:, seen], values - mean[seen])
    np.testing.assert_allclose(fit.impute(*arguments).iloc[0], expected)
    assert fit.score_samples(data, design).sum() == pytest.approx(fit.log_likelihood)
    copies = convert_table(pd.concat([new.dropna()] * 3000).assign(id=np.arange(3000).repeat(5)), formula)
    draws = fit.sample(seed=0, design=copies.design)
    np.testing.assert_allclose(np.cov(draws.T), covariance[seen][:, seen], atol=0.08 * covariance.max())
    with pytest.raises(cg.InputError, match="level that the fit has not seen"):
        fit.score(*convert_table(new.assign(arm="placebo"), formula))


def test_per_row_basis_with_unknown_entries_and_free_mean():
    rng = np.random.default_rng(5)
    rows, design = draw_growth(rng, 40, 3)
    outer = design[..., 1:] * design[..., 1:].mT
    masked = np.where(np.isnan(rows[:, :, None] + rows[:, None]), np.nan, outer)
    fit = cg.fit(rows, cg.Linear({"slope": masked, "noise": np.eye(3)}, nonnegative=[True, False]))
    expected = compute_dense_log_likelihood(rows, fit.parameters[0] * outer + fit.parameters[1] * np.eye(3), np.eye(3))
    assert fit.log_likelihood == pytest.approx(expected) and fit.certificate.stationarity < 1e-8
    assert fit.score_samples(rows).sum() == pytest.approx(expected)
    assert cg.fit(rows, fit.structure, initial=fit).certificate.iterations <= 2


def test_indefinite_per_row_basis_uses_phase_one():
    rng = np.random.default_rng(0)
    first = np.where(np.arange(200)[:, None, None] % 2, np.diag([9.0, -1]), np.diag([9.0, -2]))
    second = np.diag([-1.0, 0.3])
    rows = draw_rows(rng, first + 8 * second)
    fit = cg.fit(rows, cg.Linear([first, second]), assume_centered=True, starts=1)
    assert fit.log_likelihood > compute_dense_log_likelihood(rows, first + 8 * second)
    with pytest.raises(cg.InfeasibleError, match="no positive definite matrix"):
        cg.fit(rows, cg.Linear([first]), assume_centered=True)


@pytest.mark.parametrize("backend", ["auto", "clarabel"])
def test_singular_effect_covariance_matches_closed_form(backend):
    """With orthonormal Z, the estimate clips the eigenvalues of ZᵀSZ at σ², which pools those that it clips."""
    loadings = np.linalg.qr(np.random.default_rng(0).standard_normal((5, 2)))[0]
    rotation = loadings @ [[0.6, -0.8], [0.8, 0.6]]
    options = {"cov": np.eye(5) + rotation @ np.diag([3, -0.6]) @ rotation.T, "backend": backend}
    options["structure"] = cg.RandomEffects(loadings) + cg.Identity()
    expected = 0.85 * np.eye(5) + 3.15 * np.outer(rotation[:, 0], rotation[:, 0])
    np.testing.assert_allclose(cg.fit(**options).covariance, expected, atol=1e-6)
    np.testing.assert_allclose(cg.fit(**options, approximation=cg.Rational()).covariance, expected, atol=1e-3)


def test_given_tree_has_closed_form_rate_and_round_trips():
    rng = np.random.default_rng(0)
    text, matrix = draw_tree(rng, 8, 3)
    covariance = np.cov(rng.standard_normal((8, 30)))
    fit = cg.fit(cov=covariance, structure=cg.Tree(f"({text[:-1]}:0.25):0.5;", lengths="given"))
    assert fit.parameters == pytest.approx([np.trace(np.linalg.solve(matrix + 0.75, covariance)) / 8])
    assert fit.optimality == "global" and fit.edge_lengths["root"] == pytest.approx(0.75 * fit.parameters[0])
    assert cg.fit(cov=covariance, structure=cg.Tree(fit.newick, "given")).parameters == pytest.approx([1])


def test_plain_newick_parser_matches_token_parser():
    rng, valid_count = np.random.default_rng(0), 0
    for _ in range(3000):
        characters = list(rng.choice(["((a:1,b:2e-1)c:3,(d),e:.5):1;", "(a,(b,c));", "a:1;"]))
        for _ in range(rng.integers(3)):
            index = rng.integers(len(characters))
            characters[index : index + rng.integers(2)] = rng.choice(["", *"(),:;x1"])
        if (tree := newick._parse_plain_text(text := "".join(characters))) is not None:
            expected, valid_count = newick._parse_tokens(text), valid_count + 1
            assert tree == expected and np.array_equal(tree.lengths, expected.lengths, equal_nan=True)
    assert valid_count > 1000


def test_embedded_random_effects_keep_their_cone():
    cp = pytest.importorskip("cvxpy")
    variable = cg.variable(cg.RandomEffects(np.eye(3, 2)) + cg.Fixed(np.eye(3)), 3)
    cp.Problem(cp.Minimize(cp.trace(variable.matrix)), [*variable.constraints, variable.matrix[0, 1] == 2]).solve(
        cp.CLARABEL
    )
    np.testing.assert_allclose(variable.matrix.value, [[3, 2, 0], [2, 3, 0], [0, 0, 1]], atol=1e-4)


def test_estimator_takes_shared_matrices_only():
    from conegauss.sklearn import StructuredCovariance

    rows, design = draw_growth(np.random.default_rng(0))
    structure = cg.RandomEffects(design[0]) + cg.Identity()
    np.testing.assert_allclose(
        StructuredCovariance(structure, starts=1).fit(rows).covariance_, cg.fit(rows, structure, starts=1).covariance
    )
    with pytest.raises(cg.InputError, match="rows have different covariances"):
        StructuredCovariance(cg.RandomEffects(design) + cg.Identity(), starts=1).fit(rows)


def test_random_effects_without_residual_term_are_refused():
    with pytest.raises(cg.InfeasibleError, match=r"2 effects for 3 values.*\+ Identity\(\)"):
        cg.fit(cov=np.eye(3), structure=cg.RandomEffects(np.eye(3, 2)))
    np.testing.assert_allclose(
        cg.fit(cov=np.eye(2), structure=cg.RandomEffects(2 * np.eye(2))).parameters, [0.25, 0, 0.25], atol=1e-9
    )


def test_shared_design_equals_repeated_design():
    rows, design = draw_growth(np.random.default_rng(0))
    shared, repeated = (cg.fit(rows, cg.Toeplitz(), design=x, starts=1) for x in (design[0], design[[0] * len(rows)]))
    np.testing.assert_allclose(shared.coefficients, repeated.coefficients)
    assert shared.score(rows[:4], design[0]) == pytest.approx(repeated.score(rows[:4], design[[0] * 4]))
    assert cg.bootstrap(rows, cg.Identity(), design=design[0], resamples=3, starts=1).parameters.shape == (3, 1)


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_of_random_slopes_matches_standard_errors(parametric):
    data, design = convert_table(make_table(n=150))
    result = cg.bootstrap(data, SLOPES, design=design, resamples=60, parametric=parametric)
    np.testing.assert_allclose(result.parameter_standard_errors, result.fit.parameter_standard_errors, 0.4)
    assert not hasattr(result, "covariances") and not hasattr(result, "standard_errors")


def test_bootstrap_resamples_within_groups_and_repeats_weights():
    rows, groups = np.random.default_rng(0).standard_normal((24, 2)), np.arange(24) < 6
    rows[groups] *= 100
    result = cg.bootstrap(rows, cg.Identity(), groups=groups, weights=np.full(24, 9), resamples=60)
    assert result.standard_errors.shape == (2, 2, 2) and not result.failures
    squares = ((rows[~groups] - rows[~groups].mean(axis=0)) ** 2).mean(axis=1)
    assert result.parameter_standard_errors[0] == pytest.approx(squares.std() / np.sqrt(18 * 9), rel=0.25)


def test_fit_many_binds_each_data_set():
    problems = [draw_growth(np.random.default_rng(seed))[0] for seed in range(3)]
    design = draw_growth(np.random.default_rng(0))[1]
    structure, options = cg.RandomEffects(design) + cg.Identity(), {"design": design, "starts": 1}
    *fits, error = cg.fit_many([*problems, problems[0][:5]], structure, **options)
    assert isinstance(error, cg.InputError)
    np.testing.assert_allclose(
        [f.parameters for f in fits], [cg.fit(x, structure, **options).parameters for x in problems]
    )


def test_compare_accepts_groups_and_refuses_other_weights():
    rows, groups = np.random.default_rng(0).standard_normal((40, 3)), np.arange(40) % 2
    assert cg.compare([cg.fit(rows), cg.fit(rows, groups=groups)])["parameters"].tolist() == [9, 18]
    with pytest.raises(cg.InputError, match="REML fits with different"):
        cg.compare([cg.fit(rows, reml=True), cg.fit(rows, groups=groups, reml=True)])
    with pytest.raises(cg.InputError, match="different data"):
        cg.compare([cg.fit(rows, groups=groups, weights=1 + (np.arange(40) < 20) ^ flip) for flip in (0, 3)])


ROWS, DESIGN = draw_growth(np.random.default_rng(0), 8, 3)
DATA, TABLE_DESIGN = convert_table(make_table())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cg.fit(ROWS, weights=[-1] + [1] * 7), "not negative, but is -1.0 in row 0"),
        (lambda: cg.fit(ROWS, weights=[np.nan] * 8), "is nan in row 0"),
        (lambda: cg.fit(ROWS, weights=np.zeros(8)), "zero for every row"),
        (lambda: cg.fit(ROWS, weights=np.full(8, 0.1), reml=True), "no degrees of freedom"),
        (lambda: cg.fit(ROWS, weights=["a"] * 8), "must be numbers, but holds text"),
        (lambda: cg.fit(ROWS, groups=[1, 2]), "one value for each of the 8 rows"),
        (lambda: cg.fit(ROWS, groups=[None] + ["a"] * 7), "is missing in row 0"),
        (lambda: cg.fit(ROWS, groups="arm"), "needs a long table"),
        (lambda: cg.fit(pd.DataFrame(ROWS), groups=pd.Series(range(8))[::-1]), "index of groups= differs"),
        (lambda: cg.fit(cov=np.eye(2), weights=[1, 2]), "need the samples themselves"),
        (lambda: cg.fit(DATA, design=TABLE_DESIGN, weights="time"), "'time' varies within id 0"),
        (lambda: cg.fit(DATA, design=TABLE_DESIGN, groups="site"), "names 'site', but the table has"),
        (lambda: cg.fit(DATA.fillna(0), SLOPES), "where the data have a value"),
        (lambda: cg.fit(ROWS, SLOPES), "needs a long table"),
        (lambda: cg.fit(ROWS, cg.RandomEffects(DESIGN[:4])), "given for 4 rows, but the data have 8"),
        (lambda: cg.fit(ROWS, cg.RandomEffects(DESIGN * np.nan)), "Z is missing for variable '0' of row 0"),
        (lambda: cg.fit(ROWS, cg.RandomEffects(np.ones((4, 1)))), "there are 3 variables"),
        (lambda: cg.fit(ROWS, cg.RandomEffects(DESIGN * 1j)), "complex but the data are real"),
        (lambda: cg.RandomEffects(np.ones(3)), r"Z\[:, None\]"),
        (lambda: cg.Fixed([1.0, 2.0]), r"V\[:, None, None\]"),
        (lambda: cg.Fixed(-np.eye(2)), "negative variance"),
        (lambda: cg.Tree("(a:1,b);", "given"), "above 'b' is missing"),
        (lambda: cg.Tree("(a,b);", "fixed"), '"estimated" or "given"'),
        (lambda: cg.compile(cov=np.eye(3), structure=cg.RandomEffects(DESIGN)), "pass them to cg.fit"),
        (lambda: cg.fit(ROWS, cg.Identity(), groups=[0, 1] * 4).score(ROWS), "pass groups= here"),
        (lambda: cg.fit(ROWS, cg.Identity(), groups=[0, 1] * 4).sample(groups=[2]), "holds 2, but the fit has"),
        (lambda: cg.fit(ROWS, cg.Identity()).random_effects, "has no term RandomEffects"),
        (lambda: cg.fit(DATA, SLOPES, design=TABLE_DESIGN).covariance, "use fit.covariances"),
        (lambda: cg.bootstrap(ROWS, cg.Identity(), weights=np.full(8, 1.5), parametric=True), "takes no weights="),
    ],
)
def test_invalid_input_names_the_cause(call, cause):
    with pytest.raises(cg.InputError, match=cause):
        call()
