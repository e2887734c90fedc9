"""The pixel detectors: `pixel`, `cms-phase1` and `timepix3`."""
