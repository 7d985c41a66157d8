"""scikit-learn estimators: validate, call the mathematics, keep the results."""
