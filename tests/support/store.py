"""A store on a real Redis, with the API's and a worker's side of it driven by the test."""

import asyncio
import json
from contextlib import ExitStack, closing

import pytest

from hitmill.schemas.counters import Counters
from hitmill.schemas.deployment import Deployment
from hitmill.store.capacity import UploadCapacity
from hitmill.store.jobs import Store
from hitmill.store.leases import Leases
from hitmill.store.records import JobSpec, TaskOutcome, generate_id
from hitmill.store.upload_session import UploadSession
from hitmill.workers.consumer_state import ConsumerState
from hitmill.workers.task_context import TaskContext
from support.service import RedisServer

OUTCOME = TaskOutcome(counters=Counters(hits_in=10, clusters=3, cluster_overflow=1))


@pytest.fixture
def server(tmp_path):
    with ExitStack() as stack:
        yield RedisServer(tmp_path, stack)


@pytest.fixture
def open_store(server):
    with ExitStack() as stack:

        def open_store(**settings):
            settings = {"blob_url": None, "min_free_bytes": 0, **settings}
            store = stack.enter_context(closing(Store(Deployment(redis_url=server.url, **settings))))
            store.blobs.create_root()
            return store

        yield open_store


def open_session(store, key=None):
    capacity = UploadCapacity(store)
    capacity.measure()
    return UploadSession(capacity, key)


def upload_file(store, data, key=None):
    session = open_session(store, key)
    session.begin_file("hits", "hits.csv", None)
    session.write(data)
    session.end_file()
    return session


async def accept_job(session, settings=None, deliver_to=None, **fields):
    has_blob_store = session.store.blobs.root is not None
    spec = JobSpec(
        kind="cluster",
        settings=settings or {},
        inputs=session.inputs,
        has_blob_store=has_blob_store,
        **fields,
    )
    try:
        job = await session.submit_job(spec, deliver_to)
        await session.sync_inputs(job)
        return job
    finally:
        await session.close()
        await session.store.connection.close_async()


def submit_job(store, data=b"x,y\n1,1\n", key=None, **fields):
    return asyncio.run(accept_job(upload_file(store, data, key), **fields))


def list_messages(store, queue):
    """Return the task ids in a Celery queue, from its front."""
    messages = store.connection.redis.lrange(f"hitmill:{queue}", 0, -1)
    return [json.loads(message)["headers"]["id"] for message in reversed(messages)]


def create_context(store, task):
    return TaskContext(task, store, "cpu", ConsumerState())


class ManualWorker(Leases):
    """A worker's leases, with the test in the role of its Celery consumer."""

    def __init__(self, store, name):
        super().__init__(store, name, "consumer")
        self._redis = store.connection.redis

    def claim_next(self, queues=("small", "large")):
        for queue in queues:
            while message := self._redis.rpop(f"hitmill:{queue}"):
                if task := self.claim_task(json.loads(message)["headers"]["id"], queue, generate_id()):
                    return task
        return None

    def crash(self):
        self.recover_tasks(has_crashed=True)
