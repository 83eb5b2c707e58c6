import http.client
import json
import socket
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from detection.signals import ToneScorer, create_noise
from serving.service import (
    TIMEOUT_SECONDS,
    TOKEN,
    BlockingScorer,
    encode_audio,
    encode_speech,
    post_file,
    run_service,
    wait_for_request_count,
    wait_until,
)
from speech import create_speech

from rf_prompt_peft import Detector
from rf_prompt_peft.audio import Recording
from rf_prompt_peft.serving import request_queue
from rf_prompt_peft.serving.batching import SharedBatchScorer

MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'


@pytest.fixture(scope="module")
def client():
    with run_service(Detector(ToneScorer())) as client:
        yield client


def start_upload(client, content_length, body=b""):
    """Send the headers and `body`, and return the connection without reading a response."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=TIMEOUT_SECONDS)
    connection.request("POST", "/v1/score", body, MULTIPART_HEADERS | {"Content-Length": str(content_length)})
    return connection


def test_concurrent_responses_equal_detector_results(client):
    files = {f"{seed}.wav": encode_speech(seed % 2, seed, 1 + seed) for seed in range(16)}
    expected = Detector(ToneScorer()).score([Recording(name, content) for name, content in files.items()])
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda name: post_file(client, files[name], name).json(), files)
    for actual, result in zip(responses, expected, strict=True):
        fields = result.to_dict()
        assert list(actual) == list(fields)
        assert actual.pop("suspect") == [pytest.approx(segment, abs=1e-5) for segment in fields.pop("suspect")]
        assert actual == pytest.approx(fields, abs=1e-5)
    assert {result.verdict for result in expected} == {"real", "fake"}


def test_concurrent_requests_share_batches_and_excess_gets_429(monkeypatch):
    shared_scorers, scorer = [], BlockingScorer()

    def create_shared_scorer(*arguments):
        shared_scorers.append(SharedBatchScorer(*arguments))
        return shared_scorers[0]

    monkeypatch.setattr(request_queue, "SharedBatchScorer", create_shared_scorer)
    with run_service(Detector(scorer, batch_size=4), max_requests=7) as client, ThreadPoolExecutor(7) as pool:
        futures = [pool.submit(post_file, client, encode_speech(0))]
        wait_until(lambda: scorer.batch_sizes)
        futures += [pool.submit(post_file, client, encode_speech(index % 2)) for index in range(1, 7)]
        wait_until(lambda: len(shared_scorers[0]._queue) == 6)
        rejection = start_upload(client, content_length=1_000).getresponse()
        assert (rejection.status, rejection.getheader("Retry-After")) == (429, "1")
        rejection.close()
        scorer.is_released.set()
        assert [future.result().json()["verdict"] for future in futures] == ["real", "fake"] * 3 + ["real"]
        assert scorer.batch_sizes == [1, 4, 2] and post_file(client, encode_speech()).status_code == 200


def test_model_failure_gets_500_and_service_continues(monkeypatch):
    scorer = ToneScorer()
    with run_service(Detector(scorer), max_requests=1) as client:
        with monkeypatch.context() as patch:
            patch.setattr(scorer, "score_windows", lambda _: 1 / 0)
            assert post_file(client, encode_speech(), headers={"Connection": "close"}).status_code == 500
        assert post_file(client, encode_speech()).status_code == 200


@pytest.mark.parametrize(
    ("content", "verdict", "cause"),
    [
        (b"", "unreadable", "cannot be decoded"),
        (b"not audio" * 100, "unreadable", "cannot be decoded"),
        (encode_audio(np.zeros(16_000)), "silent", "never rises above"),
        (encode_audio(create_noise(2)), "no speech", "No speech"),
        (encode_speech(seconds=0.1), "too short", "Give at least 0.5 s"),
        (encode_audio(np.zeros((16_000, 9))), "unreadable", "9 channels, and the limit is 8"),
    ],
    ids=["empty", "text", "silence", "noise", "short", "channels"],
)
def test_recording_without_verdict_gets_422(client, content, verdict, cause):
    response = post_file(client, content)
    body = response.json()
    assert (response.status_code, body["verdict"], body["score"]) == (422, verdict, None)
    assert cause in body["detail"] and "a.wav" in body["detail"]


@pytest.mark.parametrize(
    ("options", "status_code"),
    [
        ({}, 415),
        ({"json": {"path": "a.wav"}}, 415),
        ({"files": {"file": (None, "a.wav")}}, 422),
        ({"files": {"audio": ("a.wav", b"a")}}, 422),
        ({"files": [("file", ("a.wav", b"a"))] * 2}, 400),
        ({"content": b"text", "headers": MULTIPART_HEADERS}, 400),
        ({"content": b"text", "headers": {"Content-Type": "multipart/form-data"}}, 400),
    ],
)
def test_malformed_request_gets_4xx_with_remedy(client, options, status_code):
    response = client.post("/v1/score", **options)
    assert response.status_code == status_code and "-F file=@" in response.json()["detail"]


def test_body_without_closing_boundary_is_not_scored(client):
    response = client.post("/v1/score", content=PART_HEADER + encode_speech(), headers=MULTIPART_HEADERS)
    assert response.is_client_error


def test_file_name_is_returned_as_text_and_never_opened(client, tmp_path):
    (path := tmp_path / "<b>é.wav").write_bytes(encode_speech(label=1))
    assert post_file(client, b"", str(path)).json()["verdict"] == "unreadable"
    body = post_file(client, encode_speech(label=0), path.name).json()
    assert (body["path"], body["verdict"]) == (path.name, "real")


@pytest.mark.parametrize(
    "template",
    [
        "ffconcat version 1.0\nfile '{}'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_playlist_opens_no_path_or_url(client, tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target.wav").write_bytes(encode_speech())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/target.wav"
        for target in ("target.wav", (tmp_path / "target.wav").as_uri(), url):
            response = post_file(client, template.format(target).encode(), "list.m3u8")
            assert (response.status_code, response.json()["verdict"]) == (422, "unreadable")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_large_upload_creates_no_temporary_file(client, tmp_path, monkeypatch):
    content = encode_speech() + bytes(4_000_000)
    # Creating a temporary file in a missing directory would fail the request.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert post_file(client, content).status_code == 200


def test_size_limit_applies_to_file_bytes(client):
    content = encode_speech().ljust(5_000_000, b"\0")
    assert post_file(client, content).status_code == 200
    response = post_file(client, content + b"\0")
    assert response.status_code == 413 and "limit of 5 MB" in response.json()["detail"]


def test_oversized_content_length_gets_413_before_body(client):
    assert start_upload(client, content_length=10**12).getresponse().status == 413


def test_oversized_chunked_body_gets_413_before_its_end(client):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=TIMEOUT_SECONDS)
    chunk = PART_HEADER + bytes(6_000_000)
    body = b"%x\r\n%s\r\n" % (len(chunk), chunk)
    connection.request("POST", "/v1/score", body, MULTIPART_HEADERS | {"Transfer-Encoding": "chunked"})
    assert connection.getresponse().status == 413


def test_client_with_connection_close_receives_413(client):
    request = urllib.request.Request(f"{client.base_url}/v1/score", bytes(30_000_000), MULTIPART_HEADERS)
    with pytest.raises(urllib.error.HTTPError) as error:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert error.value.code == 413 and "limit of 5 MB" in json.load(error.value)["detail"]


@pytest.mark.parametrize("file_format", ["WAV", "FLAC"])
def test_long_recording_gets_413_without_scoring(file_format):
    with run_service(Detector(scorer := ToneScorer(), batch_size=1), max_seconds=20) as client:
        response = post_file(client, encode_audio(create_speech(21, 0), file_format))
        assert (response.status_code, response.json()["verdict"], scorer.window_count) == (413, "too long", 0)
        assert "limit of 20 s" in response.json()["detail"]
        assert post_file(client, encode_audio(create_speech(20, 0), file_format)).status_code == 200


def test_duration_limit_holds_if_packets_understate_it(client, monkeypatch):
    for module in ("serving.request_queue", "audio.decoding"):
        monkeypatch.setattr(f"rf_prompt_peft.{module}.exceeds_duration", lambda *_: False)
    assert post_file(client, encode_audio(np.zeros(70 * 16_000), "FLAC")).status_code == 413


def test_stalled_upload_gets_408_and_releases_slot():
    with run_service(Detector(ToneScorer()), upload_timeout_seconds=0.1) as client:
        assert start_upload(client, 1_000, PART_HEADER).getresponse().status == 408
        assert client.get("/health").json()["request_count"] == 0


def test_disconnection_releases_slot_and_stops_scoring():
    with run_service(Detector(scorer := BlockingScorer(), batch_size=1)) as client:
        connection = start_upload(client, 1_000, PART_HEADER)
        wait_for_request_count(client, 1)
        connection.close()
        wait_for_request_count(client, 0)

        body = PART_HEADER + encode_speech(seconds=50) + b"\r\n--b--\r\n"
        connection = start_upload(client, len(body), body)
        wait_until(lambda: scorer.batch_sizes)
        connection.close()
        # Each round trip runs the event loop, which then has processed the disconnection.
        for _ in range(3):
            client.get("/health")
        scorer.is_released.set()
        wait_for_request_count(client, 0)
        assert scorer.window_count == 1


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked_without_token(client, headers, status_code):
    assert post_file(client, encode_speech(), headers=headers).status_code == status_code
    assert client.get("/health", headers=headers).status_code == status_code


def test_token_is_required_only_for_scoring():
    with run_service(Detector(ToneScorer()), token=TOKEN) as client:
        for value in (b"", b"Bearer", f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", b"Bearer \xff"):
            response = post_file(client, encode_speech(), headers={"Authorization": value})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert start_upload(client, content_length=1_000).getresponse().status == 401
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "detector.example"}
        assert post_file(client, encode_speech(), headers=headers).status_code == 200
        for path in ("/", "/health", "/docs", "/openapi.json"):
            assert (response := client.get(path)).status_code == 200 and TOKEN not in response.text


def test_openapi_document_describes_upload_and_result(client):
    document = client.get("/openapi.json").json()
    operation = document["paths"]["/v1/score"]["post"]
    assert operation["requestBody"]["content"]["multipart/form-data"]["schema"]["required"] == ["file"]
    assert {"200", "413", "422", "429"} <= operation["responses"].keys()
    assert list(document["components"]["schemas"]["Result"]["properties"]) == list(
        post_file(client, encode_speech()).json()
    )
