"""Solver backends for conegauss, found through the `conegauss.backends` entry points."""
