"""The tables of inference that options ask for."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from conegauss.cli.settings import parse_settings
from conegauss.errors import InputError
from conegauss.results import Fit


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    summary: bool
    test_method: str | None
    intervals: str | None
    level: float | None
    contrast: Sequence[str]
    means: Sequence[str]
    by: Sequence[str]
    at: Sequence[str]
    pairwise: bool
    adjust: str | None

    def __post_init__(self) -> None:
        for name in ("by", "at", "pairwise", "adjust"):
            if getattr(self, name) and not self.means:
                raise InputError(f"--{name} applies to marginal means; name their factor with --means")
        if self.adjust and not self.pairwise:
            raise InputError("--adjust applies to differences; pass --pairwise")

    @property
    def is_requested(self) -> bool:
        return any(asdict(self).values())

    @property
    def _test_arguments(self) -> dict[str, Any]:
        return {"method": (self.test_method or "satterthwaite").replace("-", "_"), "level": self.level or 0.95}

    @property
    def means_arguments(self) -> dict[str, Any]:
        """The arguments of `Fit.marginal_means`."""
        choices = {"at": parse_settings(self.at), "pairwise": self.pairwise, "adjust": self.adjust}
        return {"factor": self.means, "by": self.by, **choices, **self._test_arguments}

    def list_tables(self, fit: Fit, has_design: bool) -> dict[str, tuple[Callable[[], Any], bool]]:
        """Return, by JSON key, a function that builds each table, and whether an option asked for that table.

        The others hold what `Fit.summary` prints.
        """
        tables: dict[str, tuple[Callable[[], Any], bool]] = {}
        level = self._test_arguments["level"]
        changes_level = self.level is not None and not (self.means or self.contrast)
        if (is_explicit := bool(self.intervals) or (changes_level and not has_design)) or self.summary:
            tables["parameter_table"] = lambda: fit.parameter_table(level, self.intervals or "wald"), is_explicit  # type: ignore[arg-type]
        if (is_explicit := bool(self.test_method) or (changes_level and has_design)) or (self.summary and has_design):
            tables["coefficient_table"] = partial(fit.coefficient_table, **self._test_arguments), is_explicit
        if self.contrast:
            tables["contrasts"] = partial(self._test_contrasts, fit), True
        if self.means:
            tables["marginal_means"] = partial(fit.marginal_means, **self.means_arguments), True
        return tables

    def _test_contrasts(self, fit: Fit) -> Any:
        import pandas as pd

        rows = []
        for text in self.contrast:
            test = fit.test_contrast(text, self._test_arguments["method"])
            is_real_scalar = isinstance(test.estimate, float)
            lower, upper = test.confidence_interval(self._test_arguments["level"]) if is_real_scalar else (None, None)
            rows.append({"contrast": text, **asdict(test), "lower": lower, "upper": upper})
        return pd.DataFrame(rows, dtype=object)
