"""One factorisation and its spectrum, held-out errors along a path, and ridge on them."""
