"""The detector implementations."""
