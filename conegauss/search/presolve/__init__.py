"""What is settled before the search: equalities eliminated, constraints scaled, unidentified parameters found."""
