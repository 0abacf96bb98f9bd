"""The exact fit: the optimisation problem, its starting points, the search among its minima, and their proofs."""
