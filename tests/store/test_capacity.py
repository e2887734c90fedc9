"""Admission control and the quota of results, on a disk whose size the test sets."""

import gc

import pyarrow as pa
import pytest

from hitmill.store.errors import CapacityError
from hitmill.store.filesystem import StoragePath
from support.store import ManualWorker, create_context, open_session, submit_job, upload_file

MIB = 2**20


@pytest.fixture
def store(open_store, tmp_path, monkeypatch):
    """A disk of 1000 MiB. Other programs use 890 MiB, and 10 MiB must stay free."""

    def get_disk_space(root):
        return 110 * MIB - sum(path.stat().st_size for path in tmp_path.glob("blobs/*/*")), 1000 * MIB

    monkeypatch.setattr(StoragePath, "get_disk_space", get_disk_space)
    return open_store(blob_url=str(tmp_path / "blobs"), min_free_bytes=10 * MIB)


def test_upload_limit_counts_only_the_space_that_the_service_can_free(store):
    assert open_session(store).capacity.get_max_upload_bytes() == 20 * MIB
    job = submit_job(store, bytes(15 * MIB))
    store.cancel_or_delete_job(job.id)
    session = open_session(store)
    assert session.capacity.get_max_upload_bytes() == 20 * MIB
    with pytest.raises(CapacityError):
        session.check_capacity(18 * MIB)
    store.cancel_or_delete_job(job.id)
    open_session(store).check_capacity(20 * MIB)


def test_live_job_reserves_space_for_its_result_but_blocks_no_small_upload(store):
    submit_job(store, bytes(20 * MIB))
    open_session(store).check_capacity(100)
    with pytest.raises(CapacityError):
        open_session(store).check_capacity(MIB)


def test_upload_reserves_its_received_bytes_in_all_processes_and_not_its_declared_size(store):
    declared = open_session(store)
    declared.check_capacity(20 * MIB)
    declared.capacity.check_upload(20 * MIB, is_small=False)
    session = upload_file(store, bytes(15 * MIB))
    store.delete_expired(session.capacity.active_uploads)
    other_process = open_session(store)
    other_process.check_capacity(5 * MIB)
    with pytest.raises(CapacityError):
        other_process.check_capacity(6 * MIB)


@pytest.mark.parametrize(("other_upload_mib", "max_result_mib"), [(0, 99), (10, 49)])
def test_result_leaves_the_minimum_free_space_and_other_reservations(store, other_upload_mib, max_result_mib):
    submit_job(store, bytes(MIB))
    submit_job(store, bytes(other_upload_mib * MIB))
    context = create_context(store, ManualWorker(store, "a").claim_next())
    for _ in range(max_result_mib):
        context.save_outputs({"chunk": bytes(MIB)})
    with pytest.raises(CapacityError, match="disk is full"):
        context.save_outputs({"chunk": bytes(MIB)})
    context.discard_outputs()
    assert (store.blobs.root / context.task.id).list_file_names() == ["input-0"]


def test_failed_table_writer_writes_nothing_afterwards(store, capfd):
    submit_job(store, bytes(MIB))
    context, table = create_context(store, ManualWorker(store, "a").claim_next()), pa.table({"x": [1]})

    def write_and_fail():
        with context.open_table_writers({"clusters": table.schema}) as writers:
            writers["clusters"].write(table)
            raise CapacityError

    with pytest.raises(CapacityError):
        write_and_fail()
    gc.collect()
    assert (store.blobs.root / context.task.id).list_file_names() == ["input-0"]
    assert capfd.readouterr().err == ""
