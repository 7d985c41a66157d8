"""Model files: their schema, and the migration from format 1. See docs/model-files.md."""
