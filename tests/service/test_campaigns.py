"""Names, tags, filters and reruns."""

import pyarrow as pa
import pytest

from support.jobs import assert_matches_library, encode_hits, make_random_hits, submit_hits

HITS = make_random_hits(500)


def rerun_job(service, job, query="", **request):
    response = service.http.post(f"/v1/jobs/{job.id}/rerun?{query}", **request)
    assert response.status_code == 202, response.text
    return service.client.job(response.json()["id"])


def test_list_filters_by_name_tag_and_completeness(service):
    tags = ["campaign-9", "kalibrierung ü"]
    truncated = submit_hits(service, HITS, "filter/run 1", tag=tags, max_clusters=1).wait()
    complete = submit_hits(service, HITS, "filter/run 2", tag=tags[0]).wait()

    def list_ids(**query):
        return [job["id"] for job in service.http.get("/v1/jobs", params=query).json()["jobs"]]

    assert truncated.tags == tags
    assert list_ids(tag=tags[0]) == [complete.id, truncated.id]
    assert list_ids(name="filter/run 2") == list_ids(tag=tags[0], complete=True) == [complete.id]
    assert list_ids(tag=tags) == list_ids(tag=tags[0], complete=False) == [truncated.id]
    assert list_ids(name="filter/run") == []
    response = service.http.get("/v1/jobs?nmae=run")
    assert (response.status_code, response.json()["detail"]) == (422, "nmae: unknown parameter")


@pytest.mark.parametrize("hit_count", [500, 50_000], ids=["redis", "files"])
def test_rerun_merges_settings_and_outlasts_the_original(service, hit_count):
    hits = make_random_hits(hit_count)
    original = submit_hits(service, hits, "run", tag="rerun", min_size=2, connectivity=4)
    original.wait()
    rerun = rerun_job(
        service, original, "min_size=3&connectivity=", files={"mask": ("hot.csv", b"x,y\n3,3\n")}
    )
    original.delete()
    assert_matches_library(rerun, hits, min_size=3, mask=[(3, 3)])
    assert (rerun.status().name, rerun.status().tags) == ("run", ["rerun"])
    assert_matches_library(
        rerun_job(service, rerun, "labels=false"), hits, min_size=3, mask=[(3, 3)], labels=False
    )
    assert_matches_library(rerun_job(service, rerun, "mask="), hits, min_size=3)
    for query in ("min_size=0", "source=/data/run.csv", "detector=alice-tpc"):
        assert service.http.post(f"/v1/jobs/{rerun.id}/rerun?{query}").status_code == 422
    assert service.http.post(f"/v1/jobs/{original.id}/rerun").status_code == 404


def test_job_that_failed_on_its_columns_lists_them_and_can_be_rerun(service):
    hits = HITS.rename_columns(["evt_no", "pix_c", "pix_r"]).append_column(
        "note", pa.array([0.5] * len(HITS))
    )
    job = submit_hits(service, hits)
    details = job.wait().column_mapping
    assert [(column.name, column.type) for column in details.columns] == [
        (field.name, str(field.type)) for field in hits.schema
    ]
    assert {"x", "y"} <= set(details.open_roles)
    assert "x=NAME" in job.status().error
    columns = {"event": "evt_no", "x": "pix_c", "y": "pix_r", "charge": None, "module": None, "time": None}
    rerun = rerun_job(service, job, "columns=event=evt_no,x=pix_c,y=pix_r,charge=,module=,time=")
    assert_matches_library(rerun, hits, columns=columns)
    assert rerun.status().unused_columns == ["note"]


def test_job_lists_its_files_and_downloads_are_named_after_it(service):
    names = ["run 42.parquet", "run 43.parquet"]
    files = [
        ("hits", (name, encode_hits(HITS[start:][:200], "parquet")))
        for name, start in zip(names, (0, 200), strict=True)
    ]
    job = service.http.post("/v1/jobs?wait=200", files=files).json()
    assert (job["name"], job["files"]) == (names[0], names)
    disposition = service.http.get(f"/v1/jobs/{job['id']}/clusters?format=csv").headers["content-disposition"]
    assert disposition == 'attachment; filename="run 42.clusters.csv"'
    job = submit_hits(service, HITS, 'Müon "a";b/c.csv.gz', format="arrow")
    assert service.http.get(f"/v1/jobs/{job.id}/labels?wait=200").headers["content-disposition"] == (
        'attachment; filename="M_on _a__b_c.labels.arrows"; '
        "filename*=UTF-8''M%C3%BCon%20_a_%3Bb_c.labels.arrows"
    )


def test_labels_false_stores_no_labels(service):
    job = submit_hits(service, make_random_hits(50_000), labels="false")
    assert job.wait().tables == ["clusters"]
    assert len(list((service.directory / "blobs" / job.id).iterdir())) == 2
    assert service.http.get(f"/v1/jobs/{job.id}/labels").status_code == 404
    assert service.http.post("/v1/jobs?labels=some").status_code == 422
