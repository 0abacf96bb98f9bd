import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from conegauss.conformance import build_planted_program
from conegauss.errors import InputError
from conegauss.ir import Block, Cone, Program, Status, solve
from conegauss.ir.cones import ConeConstraint, DualProjection
from conegauss.ir.triangles import hermitian_dual, packing, smat, svec, unpacking


def hermitian(order, seed, is_complex=False):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, order, order))
    return real + real.T + (1j * (imaginary - imaginary.T) if is_complex else 0)


def test_svec_packs_lower_triangle_and_preserves_inner_products():
    root = np.sqrt(2)
    assert_allclose(svec(np.array([[1, 2, 3], [2, 4, 5], [3, 5, 6]])), [1, 2 * root, 3 * root, 4, 5 * root, 6])
    stack = np.array([hermitian(4, 0), hermitian(4, 1)])
    assert svec(stack[0]) @ svec(stack[1]) == pytest.approx(np.trace(stack[0] @ stack[1]))
    assert_allclose(smat(svec(stack)), stack)
    assert_allclose(packing(4, count=2) @ stack.ravel(), svec(stack).ravel())
    assert_allclose(unpacking(4, 2) @ svec(stack).ravel(), stack.ravel())


def test_real_form_doubles_each_eigenvalue_and_its_dual_maps_back():
    matrix, dual = hermitian(3, 0, True), hermitian(6, 1)
    real = smat((packing(3, True) @ matrix.ravel()).real)
    assert_allclose(np.linalg.eigvalsh(real), np.linalg.eigvalsh(matrix).repeat(2))
    assert np.trace(hermitian_dual(dual) @ matrix).real == pytest.approx(np.trace(dual @ real))


def test_program_is_frozen_and_keeps_its_own_copy():
    matrix, cost = sparse.eye_array(2, format="csr"), np.ones(2)
    program = Program(cost, [Block("rows", Cone.NONNEGATIVE, matrix, [0, 0])])
    cost[0] = matrix.data[0] = 7
    assert program.cost[0] == program.blocks[0].matrix[0, 0] == 1
    for array in (program.cost, program.blocks[0].offset, program.blocks[0].matrix.data):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
    with pytest.raises(AttributeError):
        program.constant = 1


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Block("b", "exponential", np.eye(2), [0, 0]), "unknown cone"),
        (lambda: Block("b", Cone.ZERO, np.eye(2), [0]), "2 matrix rows but 1 offsets"),
        (lambda: Block("b", Cone.PSD, np.eye(4), np.zeros(4), 2), "takes 3"),
        (lambda: Block("b", Cone.ZERO, np.eye(2), [0, 0], 2), "has order 1"),
        (lambda: Block("b", Cone.ZERO, np.eye(2), [0, np.nan]), "NaN"),
        (lambda: Block("b", Cone.ZERO, sparse.csr_array([[np.inf]]), [0]), "infinite"),
        (lambda: Block("b", Cone.ZERO, [[1j]], [0]), "real"),
        (lambda: Program([1], [Block("b", Cone.ZERO, np.eye(2), [0, 0])]), "2 columns"),
        (lambda: Program([1, 1], [], [[1, 2], [2, 1]]), "not positive semidefinite"),
        (lambda: Program([1, 1], [], [[2, 0], [1, 2]]), "not symmetric"),
        (lambda: Program([1, 1], [], np.eye(3)), "shape"),
    ],
)
def test_malformed_data_is_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


def test_summary_lists_each_block():
    head, _, first, *rest = str(build_planted_program(rank=2)[0]).splitlines()
    assert head == "Conic program: quadratic objective, 12 unknowns, 6 LMIs"
    assert first.split() == ["psd", "psd", "2", "4", "20", "240"]
    assert len(rest) == 5


def test_standard_form_is_sorted_by_cone_and_meets_its_stated_conditions():
    program, x, duals = build_planted_program(rank=3)
    form = program.standard_form()
    assert [stack[:3] for stack in form.stacks] == [
        ("zero", 1, 2),
        ("nonnegative", 1, 3),
        ("second-order", 3, 2),
        ("psd", 3, 3),
        ("psd", 4, 3),
    ]
    y = np.empty(len(form.b))
    for block, rows, dual in zip(program.blocks, form.block_rows, duals, strict=True):
        assert_allclose((form.b - form.A @ x)[rows], block.compute_slack(x), atol=1e-12)
        y[rows] = dual
    assert_allclose(form.P @ x + form.c + form.A.T @ y, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("cone", "order"), [(Cone.ZERO, 1), (Cone.NONNEGATIVE, 1), (Cone.SECOND_ORDER, 3), (Cone.PSD, 4)]
)
def test_projection_is_orthogonal_and_its_jacobian_matches_differences(cone, order):
    rng, rows = np.random.default_rng(0), cone.rows(order)
    values, step = rng.standard_normal((2, 30, rows))
    projection = DualProjection(cone, values)
    assert_allclose(DualProjection(cone, projection.point).point, projection.point, atol=1e-12)
    assert_allclose(np.vecdot(projection.point, values - projection.point), 0, atol=1e-12)
    change = DualProjection(cone, values + 1e-6 * step).point - DualProjection(cone, values - 1e-6 * step).point
    once = projection.apply_jacobian(step[None], lambda J: J)
    assert_allclose(once[0], change / 2e-6, atol=1e-7)
    assert_allclose(
        projection.apply_jacobian(step[None], np.square), projection.apply_jacobian(once, lambda J: J), atol=1e-12
    )
    constraint = ConeConstraint("", cone, rng.standard_normal((rows, 3)), np.zeros(rows), order)
    images = projection.apply_jacobian(constraint.matrix.T[:, None].repeat(30, axis=1), lambda J: J)
    for k, value in enumerate(values):
        hessian = DualProjection(cone, value).compute_generalized_hessian(constraint)
        assert_allclose(hessian, images[:, k] @ constraint.matrix, atol=1e-12)


@pytest.mark.parametrize(
    ("cone", "order", "inside", "outside"),
    [
        (Cone.ZERO, 1, [0], [1]),
        (Cone.NONNEGATIVE, 1, [0, 1], [1, -1]),
        (Cone.SECOND_ORDER, 3, [5, 3, 4], [4, 3, 4]),
        (Cone.PSD, 2, [1, 1, 1], [1, 2, 1]),
    ],
)
def test_program_without_unknowns_needs_no_solver(cone, order, inside, outside):
    for offset, status in ((inside, Status.OPTIMAL), (outside, Status.INFEASIBLE)):
        assert solve(Program([], [Block("b", cone, np.empty((len(offset), 0)), offset, order)])).status is status
