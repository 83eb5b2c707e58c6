"""Run `serve` from an installed rf-prompt-peft[serve], offline and in an empty directory.

Usage: ENVIRONMENT/bin/python -I .ci/check_service.py
"""

import contextlib
import http.client
import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "tests/formats/v1"
COMMAND = Path(sys.executable).with_name("rf-prompt")
ARGUMENTS = [FIXTURES / "run/adapter", "--model_name_or_path", FIXTURES / "backbone", "--precision", "float32"]
PART_HEADER = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="recording.ogg"\r\n\r\n'


def send_request(port: int, path: str, content: bytes | None = None) -> tuple[int, bytes]:
    """Get `path`, or post `content` to it as a file. Return the response's status and body."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        if content is None:
            connection.request("GET", path)
        else:
            headers = {"Content-Type": "multipart/form-data; boundary=boundary"}
            connection.request("POST", path, PART_HEADER + content + b"\r\n--boundary--\r\n", headers)
        response = connection.getresponse()
        return response.status, response.read()


def check_responses(port: int, expected: dict) -> None:
    pages = b"".join(send_request(port, path)[1] for path in ("/", "/docs")).decode()
    assets = {f"/{path.lstrip('/')}" for path in re.findall(r'(?:src|href)="([^"]+)"', pages)}
    assert "/static/page.js" in assets
    for path in ("/health", "/openapi.json", *assets):
        assert send_request(port, path)[0] == 200, path
    status, body = send_request(port, "/v1/score", Path("recording.ogg").read_bytes())
    actual = json.loads(body)
    assert status == 200 and list(actual) == list(expected), actual
    assert math.isclose(actual["score"], expected["score"], abs_tol=1e-4), (actual, expected)
    assert send_request(port, "/v1/score", b"not audio")[0] == 422


def check_service() -> None:
    corpus = Path(importlib.util.find_spec("rf_prompt_peft").origin).with_name("demo_corpus")
    shutil.copy(min(corpus.glob("audio/*_real.ogg")), "recording.ogg")
    detector, *options = ARGUMENTS
    (expected,) = json.loads(
        subprocess.check_output([COMMAND, "score", detector, "recording.ogg", "--json", *options])
    )
    with subprocess.Popen([COMMAND, "serve", *ARGUMENTS, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        match = None
        try:
            for line in process.stderr:
                print(line, end="", flush=True)
                if match := re.match(r"Serving on http://127\.0\.0\.1:(\d+)", line):
                    check_responses(int(match[1]), expected)
                    break
        finally:
            process.terminate()
            print(process.stderr.read(), end="")
    assert match and process.returncode == 0, f"serve exited with status {process.returncode}."
    print("serve returned the score of `score`, and shut down.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in ("PYTHONPATH", "RF_PROMPT_TOKEN"):
            os.environ.pop(name, None)
        os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        check_service()
