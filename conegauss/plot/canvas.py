"""Figures and label text."""

from types import ModuleType
from typing import Any

from conegauss.errors import InputError, make_missing_extra_error
from conegauss.utils.labels import escape_control_characters

# Users' labels are shown as they are, and never read as formulas.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def import_matplotlib() -> ModuleType:
    try:
        import matplotlib.figure
    except ImportError as error:
        raise make_missing_extra_error("plotting", "plot") from error
    return matplotlib


def get_figure(figure: Any, width: float, height: float) -> Any:
    """Return `figure`, or a new pyplot figure of this size in inches."""
    if figure is not None:
        if not hasattr(figure, "add_subplot"):
            raise InputError(f"figure must be a Matplotlib figure or subfigure, not {type(figure).__name__}")
        return figure
    import_matplotlib()
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def format_tick_label(label: str, max_length: int = 28) -> str:
    """Return `label` escaped and truncated to `max_length` characters. Both ends stay, as names often differ at one."""
    label = escape_control_characters(label)
    return label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[-(max_length // 2 - 1) :]}"
