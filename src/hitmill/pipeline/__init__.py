"""The pipeline from an input to a result."""
