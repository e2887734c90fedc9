"""Raw Timepix3 formats."""
