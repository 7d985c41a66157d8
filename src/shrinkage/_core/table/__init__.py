"""The table model: its candidates, learned metrics and features, and their blend."""
