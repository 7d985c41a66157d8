"""Training rows in memory, in a stream or on a cluster, their summaries and their folds."""
