"""Streams: runs that arrive in batches. They are framed in order, clustered anywhere and merged in order."""
