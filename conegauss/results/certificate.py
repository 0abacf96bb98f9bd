"""The evidence behind a fit."""

from dataclasses import dataclass

from conegauss.utils.labels import Labels, format_list

# A relative curvature below this in magnitude has no reliable sign.
MIN_CURVATURE = 1e-7


@dataclass(frozen=True, repr=False, kw_only=True)
class Certificate:
    """The evidence behind a fit, recomputed from the user's expressions at the returned matrix.

    Attributes
    ----------
    optimality, reason : str
        "global", "local" or "approximate"; and the proof, or what the search did.
    proof : str or None
        The name of the proof, such as "envelope", "spectral" or "branch and bound".
    margin : float or None
        For a spectral proof, the least excess of the objective that it shows outside the estimate's neighbourhood.
    gap : float or None
        The objective less `Fit.lower_bound`, after a spectral proof or branch and bound.
    nodes : int
        The boxes that branch and bound examined.
    stationarity : float
        The norm of the Lagrangian's gradient in the Fisher metric: about the error left in Σ, relative to Σ.
    violation : float
        The largest violation of a constraint, relative to its bound and its terms at the scale of the data.
    complementarity : float
        The sum of duals times slacks, in the units of the objective.
    least_curvature : float or None
        The least ratio of the Hessian to the Fisher matrix over the directions that the active constraints allow.
    active, not_identified : tuple of str
        The active inequalities, and the parameters that are linearly dependent.
    whitened_range : tuple of float or None
        The extreme eigenvalues of S⁻¹Σ.
    within_range : bool or None
        For an approximation, whether those lie where it holds.
    starts, minima, ties : int
        The runs made, the distinct minima found, and the other matrices with the same objective.
    iterations : int
        Of the best run.
    backends : tuple of str
        The conic solvers that were called.
    fallbacks : dict of str to int
        How often each recovery path of the optimiser was taken, over all runs.

    Examples
    --------
    >>> fit = cg.fit(cov=[[2, 1], [1, 2]], constraints=lambda C: [C[0, 1] <= 0.5])
    >>> fit.certificate.active, fit.certificate.violation < 1e-12
    (('C[0, 1] <= 0.5',), True)
    """

    optimality: str
    reason: str
    proof: str | None = None
    margin: float | None = None
    gap: float | None = None
    nodes: int = 0
    stationarity: float
    violation: float
    complementarity: float
    least_curvature: float | None
    active: Labels
    not_identified: Labels
    whitened_range: tuple[float, float] | None
    within_range: bool | None
    starts: int
    minima: int
    ties: int
    iterations: int
    backends: Labels
    fallbacks: dict[str, int]

    @property
    def second_order(self) -> bool | None:
        """Whether the point is a strict local minimum; None if that was not, or could not be, determined."""
        curvature = self.least_curvature
        return None if curvature is None or not abs(curvature) > MIN_CURVATURE else curvature > 0

    def __repr__(self) -> str:
        verdicts = {
            True: "passed",
            False: "negative along a direction that the constraints block",
            None: "inconclusive",
        }
        rows = {
            "optimality": f"{self.optimality}: {self.reason}",
            "proof": self.proof,
            "margin": self.margin is not None and f"{self.margin:.3g}",
            "gap": self.gap is not None and f"{self.gap:.3g}",
            "nodes": self.nodes,
            "stationarity": f"{self.stationarity:.1e}",
            "violation": f"{self.violation:.1e}",
            "complementarity": f"{self.complementarity:.1e}",
            "second order": self.least_curvature is not None
            and f"{verdicts[self.second_order]} (least curvature {self.least_curvature:.3g})",
            "active": format_list(self.active, 40),
            "not identified": format_list(self.not_identified, 40),
            "eigenvalues of S⁻¹Σ": self.whitened_range and "{:.4g} to {:.4g}".format(*self.whitened_range),
            "starts": self.starts
            and f"{self.starts}, ending at {self.minima} distinct minim{'um' if self.minima == 1 else 'a'}",
            "ties": self.ties
            and f"{self.ties} other matri{'x is' if self.ties == 1 else 'ces are'} tied; see fit.minima",
            "backends": format_list(self.backends),
            "fallbacks": format_list(f"{name} ({count})" for name, count in self.fallbacks.items()),
        }
        return "\n".join(f"{name:<21}{text}" for name, text in rows.items() if text)
