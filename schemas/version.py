"""The version as a literal, because scripts/check-gpu runs from a checkout that is not installed."""

VERSION = "0.1.0"
