"""The Celery configuration, and the message that carries a task."""

from typing import Any
from urllib.parse import urlsplit

import kombu
from celery import Celery
from kombu.utils import json
from redis.connection import parse_url

from hitmill.schemas.jobs import QueueName
from hitmill.store.redis_config import PREFIX, TIMEOUTS, get_tls_options

TASK_NAME = "hitmill.run_task"


def get_broker_url(redis_url: str) -> str:
    """Return the Celery broker URL of a redis-py URL. TLS is configured apart from it."""
    parts, db = urlsplit(redis_url), parse_url(redis_url).get("db", 0)  # type: ignore[no-untyped-call]
    if parts.scheme == "unix":
        return f"redis+socket://{parts.netloc}{parts.path}?virtual_host={db}"
    return f"redis://{parts.netloc}/{db}"


def create_celery_app(redis_url: str, queue: QueueName) -> Any:
    """Return a Celery application whose workers consume ``queue`` on the Redis at ``redis_url``."""
    app = Celery("hitmill", broker=get_broker_url(redis_url), fixups=[])
    app.conf.update(
        accept_content=["json"],
        broker_use_ssl=get_tls_options(redis_url) or None,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        # The reaper resends a lost message. Kombu's own acknowledgements would add two writes to each task,
        # and in version 5.7.0 they crash the consumer if Redis disconnects while one is outstanding.
        broker_transport_options={**TIMEOUTS, "ack_emulation": False, "priority_steps": [0]},
        # A late acknowledgement wakes Celery's event loop, which then pops the next message at once.
        task_acks_late=True,
        task_default_queue=PREFIX + queue,
        # Declaring a queue is a write, which a full Redis would reject.
        task_queues=[kombu.Queue(PREFIX + queue, no_declare=True)],
        task_ignore_result=True,
        worker_disable_prefetch=True,
        worker_enable_prefetch_count_reduction=False,
    )
    return app


def create_message_template() -> str:
    """Return a task's message as Celery and kombu serialize it, with @ID@, @QUEUE@ and @SEQUENCE@ to fill in.

    The Lua script sends the message in the transaction that queues the task. Unlike a separate ``send_task``,
    that cannot be interrupted between the two, and it saves one of Redis's flushes to disk for each task.
    """
    with Celery(set_as_current=False, fixups=[]) as app, kombu.Connection("memory://") as connection:
        headers, properties, body, _ = app.amqp.as_task_v2(
            "@ID@", TASK_NAME, origin="hitmill", ignore_result=True
        )
        queue = connection.SimpleQueue("hitmill-template")
        queue.put(body, serializer="json", headers=headers, **properties)
        message = queue.get_nowait()
        message.ack()
        envelope = message.serializable()
    envelope["properties"] |= {
        "delivery_tag": "@SEQUENCE@",
        "delivery_info": {"exchange": "", "routing_key": PREFIX + "@QUEUE@"},
    }
    return str(json.dumps(envelope))
