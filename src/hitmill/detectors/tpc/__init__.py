"""The time projection chamber: `alice-tpc`."""
