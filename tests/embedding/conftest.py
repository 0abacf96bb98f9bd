"""A user's model in each of the three libraries, behind the few calls that the tests need."""

import numpy as np
import pytest


class Cvxpy:
    def __init__(self):
        self.module, self.library = pytest.importorskip("cvxpy"), "cvxpy"

    def matrix(self, order, is_complex=False):
        return self.module.Variable((order, order), **{"hermitian" if is_complex else "symmetric": True})

    def unsymmetric(self, order):
        return self.module.Variable((order, order))

    def between(self, matrix, lower, upper):
        return [matrix >> lower, matrix << upper]

    def minimise(self, term, constraints=()):
        problem = self.module.Problem(self.module.Minimize(term.objective), [*term.constraints, *constraints])
        return problem.solve("CLARABEL", canon_backend="SCIPY")

    def value(self, expression):
        return expression.value


class Picos:
    def __init__(self):
        self.module, self.library = pytest.importorskip("picos"), "picos"

    def matrix(self, order, is_complex=False):
        return (self.module.HermitianVariable if is_complex else self.module.SymmetricVariable)("C", order)

    def unsymmetric(self, order):
        return self.module.RealVariable("C", (order, order))

    def between(self, matrix, lower, upper):
        return [matrix >> lower, matrix << upper]

    def minimise(self, term, constraints=()):
        problem = self.module.Problem(solver="cvxopt")
        problem.minimize = term.objective
        problem.require([*term.constraints, *constraints])
        problem.solve()
        return problem.value

    def value(self, expression):
        return expression.np


class Fusion:
    def __init__(self):
        self.module = pytest.importorskip("mosek.fusion")
        self.library = self.module.Model()
        # An interior point is off by the square root of its gap, and the tests check four digits of Σ.
        for name in ("intpntCoTolRelGap", "intpntCoTolPfeas"):
            self.library.setSolverParam(name, 1e-10)

    def matrix(self, order, is_complex=False):
        real = self.library.variable(self.module.Domain.inPSDCone(order))
        if not is_complex:
            return real
        free = self.unsymmetric(order)
        return real, self.module.Expr.sub(free, free.transpose())

    def unsymmetric(self, order):
        return self.library.variable([order, order])

    def between(self, matrix, lower, upper):
        gaps = self.module.Expr.sub(matrix, lower), self.module.Expr.sub(upper, matrix)
        return [self.library.constraint(gap, self.module.Domain.inPSDCone()) for gap in gaps]

    def minimise(self, term, constraints=()):
        self.library.objective(self.module.ObjectiveSense.Minimize, term.objective)
        self.library.solve()
        return self.library.primalObjValue()

    def value(self, expression):
        """Only a variable has a level, so one is tied to the expression."""
        copy = self.library.variable(expression.getShape())
        self.library.constraint(self.module.Expr.sub(copy, expression), self.module.Domain.equalsTo(0.0))
        self.library.solve()
        return np.reshape(copy.level(), expression.getShape())


@pytest.fixture(params=[Cvxpy, Picos, Fusion])
def new_model(request, monkeypatch):
    """Makes empty models. Clarabel stands in for MOSEK's optimiser, and MOSEK judges every optimum."""
    violations = []
    if request.param is Fusion:
        pytest.importorskip("mosek")
        import mosek_stand_in

        violations = mosek_stand_in.install(monkeypatch)
    yield request.param
    assert max(violations, default=0) < 1e-4


@pytest.fixture
def model(new_model):
    return new_model()


@pytest.fixture
def cp():
    return pytest.importorskip("cvxpy")
