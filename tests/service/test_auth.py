import re
import stat

import pytest

from support.service import Endpoint

ROUTES = ["/v1/jobs", f"/v1/jobs/{'0' * 24}/clusters", "/v1/workers", "/metrics", "/openapi.json"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_loopback_rejects_foreign_host_and_origin(service, headers, status):
    assert service.http.get("/v1/jobs", headers=headers).status_code == status


def test_token_is_generated_stored_and_required_off_loopback(processes):
    api = processes.start_api(host="0.0.0.0")
    token_file = processes.directory / "data/token"
    token = token_file.read_text().strip()
    assert token in api.process.read_log()
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    for invalid_headers in (
        {},
        {"Authorization": f"Bearer {token[:-1]}"},
        {"Authorization": f"Basic {token}"},
    ):
        responses = [
            api.http.get(path, headers=invalid_headers) for path in [*ROUTES, "/static/%2e%2e/v1/jobs/"]
        ]
        assert [response.status_code for response in responses] == [401] * len(ROUTES) + [404]
        assert (
            api.http.post("/v1/jobs", content=b"x,y\n", headers=invalid_headers).headers["www-authenticate"]
            == "Bearer"
        )
    assert [api.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]

    api.process.kill()
    api.process.start()
    restarted_api = Endpoint(api.process, token)
    processes.callback(restarted_api.close)
    assert restarted_api.client.jobs().total == 0


def test_configured_token_is_required_on_loopback_and_not_printed(processes):
    api = processes.start_api(api_token="open-sesame", allowed_hosts="hits.example")
    assert api.http.get("/v1/jobs", headers={"Authorization": ""}).status_code == 401
    proxy_headers = {"Host": "hits.example", "Origin": "https://hits.example"}
    assert api.http.get("/v1/jobs", headers=proxy_headers).status_code == 200
    assert not re.search("sesame", api.process.read_log())
