"""A worker: one supervising process, and Celery consumer processes for the two queues."""
