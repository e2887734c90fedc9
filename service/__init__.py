"""The HTTP API. It streams an upload's bytes to the store; only a worker decodes them."""
