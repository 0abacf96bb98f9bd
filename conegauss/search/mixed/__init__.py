"""The parts of the search that serve groups, per-row covariances and the fast likelihoods of variance components."""
