"""Device selection, self-test, reports and launch-geometry tuning."""
