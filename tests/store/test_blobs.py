import os
import random
import stat
from itertools import pairwise

import pytest

from hitmill.schemas.errors import InputError
from hitmill.store.blobs import MAX_SMALL_BLOB_BYTES, REDIS_CHUNK_BYTES, BlobWriter
from hitmill.store.errors import BlobNotFoundError
from hitmill.store.filesystem import find_source

SIZES = [0, 1, MAX_SMALL_BLOB_BYTES, MAX_SMALL_BLOB_BYTES + 1, 5 * REDIS_CHUNK_BYTES]
SIZES += [REDIS_CHUNK_BYTES - 1, REDIS_CHUNK_BYTES, REDIS_CHUNK_BYTES + 1]


def write_file(blobs, job_id, name):
    writer = BlobWriter(blobs, job_id, name, "files", max_small_bytes=0)
    writer.write(b"clusters")
    return writer.finish()


@pytest.mark.parametrize("storage", ["redis", "files"])
def test_blob_round_trips_for_any_chunking(open_store, server, tmp_path, storage):
    blobs = open_store(blob_url=str(tmp_path / "blobs") if storage == "files" else None).blobs
    rng = random.Random(0)
    for size in SIZES:
        data, writer = rng.randbytes(size), BlobWriter(blobs, "job", f"blob-{size}", storage)
        for start, stop in pairwise(sorted([0, size, *(rng.randint(0, size) for _ in range(3))])):
            writer.write(data[start:stop])
        blob = writer.finish()
        for field, chunk in writer.small_blobs.items():
            server.redis.hset("hitmill:data:job", field, chunk)
        assert blob.storage == (storage if size > MAX_SMALL_BLOB_BYTES else "redis")
        assert blobs.read_buffer("job", blob).to_pybytes() == b"".join(blobs.read_chunks("job", blob)) == data
        for start, stop in (sorted(rng.choices([0, size, rng.randint(0, size)], k=2)) for _ in range(6)):
            assert blobs.read_range("job", blob, start, stop).to_pybytes() == data[start:stop]
        blobs.delete_blob("job", blob)
    assert server.redis.keys() == []
    assert not list(tmp_path.glob("blobs/job/*"))
    with pytest.raises(BlobNotFoundError):
        blobs.read_buffer("job", blob.model_copy(update={"storage": "redis"}))


def test_file_corrupted_by_a_power_loss_is_never_read(open_store, tmp_path):
    blobs = open_store(blob_url=str(tmp_path / "blobs")).blobs
    intact, corrupt = (write_file(blobs, "job", name) for name in ("intact", "corrupt"))
    (tmp_path / "blobs/job/corrupt").write_bytes(bytes(8))
    for path in (tmp_path / "blobs/job").iterdir():
        os.utime(path, (0, 0))
    assert blobs.read_buffer("job", intact) == b"clusters"
    with pytest.raises(BlobNotFoundError, match="power loss"):
        blobs.read_buffer("job", corrupt)


@pytest.mark.parametrize(("root_mode", "denied_bits"), [(0o755, 0o077), (0o777, 0o077), (0o2775, 0o007)])
def test_old_and_new_files_are_private_and_other_files_are_unchanged(
    open_store, tmp_path, root_mode, denied_bits
):
    root, old_id, new_id = tmp_path / "blobs", "0" * 24, "1" * 24
    (root / old_id).mkdir(parents=True)
    root.chmod(root_mode)
    (root / old_id).chmod(0o775)
    for path in (root / old_id / "input-0", root / "notes.txt"):
        path.touch()
        path.chmod(0o664)
    write_file(open_store(blob_url=str(root)).blobs, new_id, "input-0")
    for path in (root / job_id / name for job_id in (old_id, new_id) for name in ("", "input-0")):
        assert path.stat().st_mode & denied_bits == 0
    assert (root / old_id / "input-0").stat().st_mode & 0o777 == 0o664 & ~denied_bits
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, root / "notes.txt")] == [root_mode, 0o664]


def test_source_must_be_under_a_root(tmp_path):
    root = tmp_path / "runs"
    root.mkdir()
    (root / "link").symlink_to(tmp_path / "private.csv")
    for url in (f"{root}/a b.csv", f"file://{root}/a%20b.csv", f"{root}/sub/../a b.csv"):
        assert find_source(url, [str(root)]).path == str(root.resolve() / "a b.csv")
    outside_urls = [f"{root}{suffix}" for suffix in ("/../private.csv", "-old/a.csv", "/link", "", "/a\0")]
    for url in [*outside_urls, f"file://{root}/%2e%2e/private.csv", f"s3:/{root}/a"]:
        with pytest.raises(InputError, match="HITMILL_SOURCE_ROOTS"):
            find_source(url, [str(root)])
    with pytest.raises(InputError, match="HITMILL_SOURCE_ROOTS"):
        find_source(f"{root}/a.csv", [])
