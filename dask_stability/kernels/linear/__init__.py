"""Linear models of a number, solved from weighted cross-products."""
