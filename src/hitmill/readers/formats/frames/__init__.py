"""Frame-based formats: dense and sparse frames, and cluster logs. Each frame is an event."""
