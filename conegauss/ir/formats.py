"""CBF and SDPA sparse files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
from scipy import sparse

from conegauss.errors import InputError
from conegauss.ir.cones import Cone
from conegauss.ir.standard import Stack, StandardForm
from conegauss.ir.triangles import triangle
from conegauss.utils.arrays import Array
from conegauss.utils.files import replace_atomically

_CBF_CONES = {Cone.ZERO: "L=", Cone.NONNEGATIVE: "L+", Cone.SECOND_ORDER: "Q"}
_LINES_PER_CHUNK = 65536


def write_form(path: str | os.PathLike[str], form: StandardForm, names: Sequence[str]) -> None:
    """Write `form` in the format that the suffix of `path` names; `names` are those of its blocks."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".cbf", ".dat-s"):
        raise InputError(f"cannot infer the format of {path}; end the name in .cbf (CBF) or .dat-s (SDPA)")
    # Escaped and truncated, so that no name can end its comment or overflow a reader's line buffer.
    comments = [f"{len(form.c)} unknowns; the objective's constant is {form.constant!r}"]
    comments += [f"block {name!a:.200}" for name in names]
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="\n") as file:
        (_write_cbf if suffix == ".cbf" else _write_sdpa)(file, form.linearised(ordered=False), comments)


def _write_lines(file: TextIO, *columns: Array) -> None:
    """Write one line per entry, with floats in the shortest form that reads back exactly."""
    layout = " ".join(["%r"] * len(columns)) + "\n"
    for start in range(0, len(columns[0]), _LINES_PER_CHUNK):
        part = (column[start : start + _LINES_PER_CHUNK].tolist() for column in columns)
        file.writelines(map(layout.__mod__, zip(*part, strict=True)))


def _get_positions(stack: Stack) -> tuple[Array, Array, Array, Array]:
    """Return, for each row of a stack, its cone, its row ≥ column in that cone's matrix, and its packing weight.

    A second-order cone fills the first column.
    """
    if stack.cone is Cone.PSD:
        i, j, weight = triangle(stack.order)
    else:
        i, j, weight = np.arange(stack.order), np.zeros(stack.order, int), np.ones(stack.order)
    n = stack.cones
    return np.arange(n).repeat(len(i)), np.tile(i, n), np.tile(j, n), np.tile(weight, n)


def _write_cbf(file: TextIO, form: StandardForm, comments: list[str]) -> None:
    def write_section(keyword: str, *columns: Array) -> None:
        if len(columns[0]):
            file.write(f"\n{keyword}\n{len(columns[0])}\n")
            _write_lines(file, *columns)

    size, orders = len(form.c), form.orders(Cone.PSD)
    file.writelines(f"# {comment}\n" for comment in comments)
    file.write(f"VER\n1\n\nOBJSENSE\nMIN\n\nVAR\n{size} 1\nF {size}\n")
    write_section("PSDCON", np.array(orders))

    # Which LMI each row belongs to (−1 for none), and where in it.
    lmi, i, j = np.full((3, len(form.b)), -1)
    weight, domains = np.ones(len(form.b)), []
    for stack in form.stacks:
        rows = stack.rows
        if stack.cone is Cone.PSD:
            cone_index, i[rows], j[rows], weight[rows] = _get_positions(stack)
            lmi[rows] = cone_index + lmi.max() + 1
        else:
            lengths = [stack.order] * stack.cones if stack.cone is Cone.SECOND_ORDER else [stack.cones]
            domains += [f"{_CBF_CONES[stack.cone]} {length}\n" for length in lengths]
    scalar = lmi < 0
    if domains:
        file.write(f"\nCON\n{scalar.sum()} {len(domains)}\n{''.join(domains)}")

    write_section("OBJACOORD", np.flatnonzero(form.c), form.c[form.c != 0])
    file.write(f"\nOBJBCOORD\n{form.constant!r}\n")
    A, b = form.A[scalar].tocoo(), form.b[scalar]
    write_section("ACOORD", A.row, A.col, -A.data)
    write_section("BCOORD", np.flatnonzero(b), b[b != 0])
    A, b = form.A[~scalar].tocoo(), form.b[~scalar]
    lmi, i, j, weight = lmi[~scalar], i[~scalar], j[~scalar], weight[~scalar]
    write_section("HCOORD", lmi[A.row], A.col, i[A.row], j[A.row], -A.data / weight[A.row])
    write_section("DCOORD", lmi[b != 0], i[b != 0], j[b != 0], (b / weight)[b != 0])


def _write_sdpa(file: TextIO, form: StandardForm, comments: list[str]) -> None:
    """The format has only `Σ xₖ Fₖ − F₀ ⪰ 0`: equalities become pairs, and second-order cones arrow LMIs."""
    if not form.stacks:
        raise InputError("an SDPA file needs at least one constraint; write a .cbf file instead")
    sizes: list[int] = []
    entries: list[tuple[Array, ...]] = []  # (row of the form, its factor, block, row ≥ column in the block)
    for stack in form.stacks:
        cone_index, i, j, weight = _get_positions(stack)
        rows, first = np.arange(stack.rows.start, stack.rows.stop), len(sizes) + 1
        if stack.cone in (Cone.ZERO, Cone.NONNEGATIVE):
            signs = (1, -1) if stack.cone is Cone.ZERO else (1,)
            for k, sign in enumerate(signs):
                entries.append((rows, sign * weight, i + first + k, cone_index, cone_index))
            sizes += [-stack.cones] * len(signs)
            continue
        entries.append((rows, 1 / weight, cone_index + first, i, j))
        if stack.cone is Cone.SECOND_ORDER:
            entries.append(tuple(part[i > 0] for part in (rows - i, weight, cone_index + first, i, i)))
        sizes += [stack.order] * stack.cones
    rows, factor, block, i, j = map(np.concatenate, zip(*entries, strict=True))
    F = sparse.hstack([sparse.csr_array(form.b[:, None]), form.A], format="csr")[rows].tocsc().tocoo()

    file.writelines(f"* {comment}\n" for comment in comments)
    file.write(f"{len(form.c)}\n{len(sizes)}\n{' '.join(map(str, sizes))}\n")
    file.write(" ".join(map(repr, form.c.tolist())) + "\n")
    _write_lines(file, F.col, block[F.row], j[F.row] + 1, i[F.row] + 1, -F.data * factor[F.row])
