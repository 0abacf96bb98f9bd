from typing import NamedTuple

import pytest


class Choice(NamedTuple):
    name: str
    options: dict
    stop: dict
    needs: str


CHOICES = {
    "clarabel": Choice("clarabel", {}, {"max_iter": 1}, "clarabel"),
    "scs": Choice("scs", {}, {"max_iters": 1}, "scs"),
    "cvxopt": Choice("picos", {}, {"max_iterations": 1}, "picos"),
    "qics": Choice("picos", {"solver": "qics"}, {"max_iterations": 1}, "qics"),
    "mosek": Choice("mosek", {}, {"intpntMaxIterations": 1}, "mosek"),
    "mosek-primal": Choice("mosek", {"form": "primal"}, {"intpntMaxIterations": 1}, "mosek"),
    "mosek-dual": Choice("mosek", {"form": "dual"}, {"intpntMaxIterations": 1}, "mosek"),
}


@pytest.fixture(params=[key for key in CHOICES if key != "mosek"])
def backend(request, monkeypatch):
    """Each way to solve. Clarabel stands in for MOSEK's optimiser, and MOSEK judges every optimum."""
    choice, violations = CHOICES[request.param], []
    pytest.importorskip(choice.needs)
    if choice.name == "mosek":
        import mosek_stand_in

        violations = mosek_stand_in.install(monkeypatch)
    yield choice
    assert max(violations, default=0) < 1e-4
