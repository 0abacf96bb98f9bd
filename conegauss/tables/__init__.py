"""Readers for the shell's input files. Each returns the numbers of a clean file, or an error that names the cause."""

from conegauss.tables.bounds import Bound, read_bounds
from conegauss.tables.covariates import read_long_table, read_variable_table
from conegauss.tables.matrices import read_matrix
from conegauss.tables.samples import read_samples
from conegauss.tables.sources import Layout, Table, find_columns, read_array, read_text
from conegauss.tables.writing import format_csv

__all__ = [
    "Bound",
    "Layout",
    "Table",
    "find_columns",
    "format_csv",
    "read_array",
    "read_bounds",
    "read_long_table",
    "read_matrix",
    "read_samples",
    "read_text",
    "read_variable_table",
]
