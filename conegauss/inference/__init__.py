"""Standard errors, intervals and tests at a minimum of the likelihood."""
