"""The exceptions that conegauss raises, and messages that each interface can format in its own terms."""

from collections.abc import Callable, Iterable
from string.templatelib import Template
from typing import NamedTuple, Self


class Argument(NamedTuple):
    """A keyword argument that a message refers to. `value` is Python source text, or empty."""

    name: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


class PythonUsage(Argument):
    """Python code other than a keyword argument, such as an attribute, that a message refers to. `name` is its text."""

    def __str__(self) -> str:
        return self.name


class Message(str):
    """Text that keeps the `Argument` objects interpolated into it, so that the shell can print its own options.

    Build one from a template string: ``Message(t"pass {Argument('n')} along with {Argument('cov')}")``. A message
    that is interpolated into another template keeps its arguments.
    """

    parts: tuple[str | Argument, ...]

    def __new__(cls, *pieces: str | Argument | Template) -> Self:
        parts = tuple(part for piece in pieces for part in _split_parts(piece))
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def __getnewargs__(self) -> tuple[str | Argument, ...]:  # type: ignore[override]
        return self.parts

    def render(self, format_argument: Callable[[Argument], str]) -> str:
        """Return the text with each argument formatted by `format_argument`."""
        return "".join(format_argument(part) if isinstance(part, Argument) else part for part in self.parts)


def _split_parts(piece: str | Argument | Template) -> Iterable[str | Argument]:
    if not isinstance(piece, Template):
        yield from getattr(piece, "parts", (piece,))
        return
    for item in piece:
        if isinstance(item, str):
            yield item
        elif isinstance(item.value, Argument | Message | Template):
            yield from _split_parts(item.value)
        else:
            yield format(repr(item.value) if item.conversion == "r" else item.value, item.format_spec)


class ConegaussError(Exception):
    """Base class of the errors that conegauss raises.

    Attributes
    ----------
    message : str
        The cause and the next step.
    arguments : tuple of str
        The keyword arguments that the message refers to.
    variables, constraints, parameters : tuple of str
        The names of the variables, constraints and parameters that cause the error; empty if none does.

    Examples
    --------
    >>> try:
    ...     cg.fit([[1.0, 5.0], [2.0, 5.0], [4.0, 5.0]], labels=["a", "b"])
    ... except cg.ConegaussError as error:
    ...     print(type(error).__name__, error.variables)
    UnboundedError ('b',)
    """

    def __init__(
        self,
        message: str | Template,
        *,
        variables: Iterable[str] = (),
        constraints: Iterable[str] = (),
        parameters: Iterable[str] = (),
    ) -> None:
        self.message = Message(message)
        self.arguments = tuple(part.name for part in self.message.parts if type(part) is Argument)
        self.variables, self.constraints, self.parameters = tuple(variables), tuple(constraints), tuple(parameters)
        super().__init__(str(self.message))


class InputError(ConegaussError, ValueError):
    """The data, the model or an option is invalid, or exceeds a stated limit.

    Examples
    --------
    >>> try:
    ...     cg.fit(cov=[[2, 1], [1, 2]]).aic
    ... except cg.InputError as error:
    ...     print(error.arguments)
    ('n', 'cov')
    """


class UnavailableError(InputError, AttributeError):
    """An attribute is not defined for this result. `hasattr` returns False for it.

    Examples
    --------
    >>> hasattr(cg.fit(cov=[[2, 1], [1, 2]]), "newick")
    False
    """


class InfeasibleError(ConegaussError):
    """No positive definite matrix has the structure and satisfies the `constraints` that the error names.

    Examples
    --------
    >>> try:
    ...     cg.fit(cov=np.eye(2), structure=cg.Correlation(), constraints=lambda C: [C[0, 1] >= 2])
    ... except cg.InfeasibleError as error:
    ...     print(error.constraints)
    ('C[0, 1] >= 2',)
    """


class UnboundedError(ConegaussError):
    """The likelihood has no maximum: it increases without bound as the covariance of `variables` becomes singular.

    Examples
    --------
    >>> try:
    ...     cg.fit(cov=np.ones((2, 2)), labels=["a", "b"])
    ... except cg.UnboundedError as error:
    ...     print(error.variables)
    ('a', 'b')
    """


class SolverError(ConegaussError):
    """A solver stopped without a solution that passes the checks.

    Attributes
    ----------
    status : str or None
        The solver's own termination status.

    Examples
    --------
    >>> try:
    ...     cg.fit(cov=[[2, 1], [1, 2]], approximation=cg.Rational(), backend_options={"max_iter": 1})
    ... except cg.SolverError as error:
    ...     print(error.status)
    MaxIterations
    """

    def __init__(self, message: str | Template, status: str | None = None, *, constraints: Iterable[str] = ()) -> None:
        super().__init__(message, constraints=constraints)
        self.status = status


def make_missing_extra_error(feature: str | Template, extra: str) -> InputError:
    """Return the error for an optional `feature` whose packages, those of `extra`, are not installed."""
    return InputError(
        t"{feature} needs the '{extra}' extra, conegauss[{extra}]; "
        t'in the conegauss checkout, run: pip install ".[{extra}]"'
    )
