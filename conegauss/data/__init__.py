"""Validated observations: arrays, data frames, long tables, and their reduction to sample blocks."""
