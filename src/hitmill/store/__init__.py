"""Job storage: records, Celery queues and leases in Redis, inputs and results in Redis or a blob store."""
