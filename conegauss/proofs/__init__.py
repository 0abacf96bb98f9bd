"""Bounds that prove a minimum of the likelihood global, for affine models. They work on plain arrays."""
