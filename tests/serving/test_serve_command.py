import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from peft import get_peft_model
from serving.service import (
    TIMEOUT_SECONDS,
    TOKEN,
    create_client,
    encode_speech,
    wait_for_request_count,
    wait_until,
)
from transformers import AutoModel

from rf_prompt_cli import main
from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.serving import server


@pytest.fixture(autouse=True)
def _unset_token(monkeypatch):
    monkeypatch.delenv("RF_PROMPT_TOKEN", raising=False)


@pytest.fixture
def bound_addresses(monkeypatch):
    """Replace the server's sockets with a mock that records the addresses."""
    addresses = []
    listener = SimpleNamespace(setsockopt=lambda *_: None, bind=addresses.append)
    monkeypatch.setattr(server, "socket", SimpleNamespace(**vars(socket) | {"socket": lambda *_: listener}))
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_non_loopback_host_requires_token(bound_addresses, capsys, host):
    assert main(["serve", "--host", host]) == 1 and bound_addresses == []
    assert f"--host {host} is reachable from other machines" in capsys.readouterr().err
    server.bind_socket(host, 9000, has_token=True)
    assert bound_addresses[0][:2] == (host, 9000)


@pytest.mark.parametrize("token", ["", "short", "has a space in the middle", "é" * 20])
def test_invalid_token_is_rejected(monkeypatch, capsys, token):
    monkeypatch.setenv("RF_PROMPT_TOKEN", token)
    assert main(["serve", "absent", "--port", "0"]) == 1 and "at least 16 ASCII" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--port=70000", "--max_requests=0", "--max_seconds=nan", "--max_megabytes=-1"])
def test_invalid_option_is_named(capsys, option):
    assert main(["serve", "absent", "--port", "0", option]) == 1
    assert f"{option.partition('=')[0]} is " in capsys.readouterr().err


def test_used_port_is_reported_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["serve", "absent", "--port", str(listener.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def test_missing_extra_is_reported(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, server.__name__)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "absent", "--port", "0"]) == 1 and "pip install '.[serve]'" in capsys.readouterr().err


def is_refusing_connections(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) != 0


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_shutdown_completes_request_with_score_of_score_command(tiny_backbone, tmp_path, monkeypatch, capsys, number):
    monkeypatch.chdir(tmp_path)
    get_peft_model(AutoModel.from_pretrained(tiny_backbone), RFPromptConfig()).save_pretrained("adapter")
    (tmp_path / "a.wav").write_bytes(content := encode_speech(seconds=9))
    options = ["--precision", "float32", "--device", "cpu", "--threshold", "100"]
    assert main(["score", "adapter", "a.wav", "--json", *options]) == 0
    (expected,) = json.loads(capsys.readouterr().out)

    command = [sys.executable, "-W", "ignore", "-m", "rf_prompt_cli", "serve", "adapter", "--port", "0", *options]
    environment = os.environ | {"RF_PROMPT_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, port = re.match(r"Serving on (http://127.0.0.1:(\d+))", process.stderr.readline()).groups()
            with create_client(url) as client:
                request = client.build_request("POST", "/v1/score", files={"file": ("a.wav", content)})
                connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=TIMEOUT_SECONDS)
                connection.request("POST", "/v1/score", None, {**request.headers, "Authorization": f"Bearer {TOKEN}"})
                wait_for_request_count(client, 1)
            process.send_signal(number)
            wait_until(lambda: is_refusing_connections("127.0.0.1", int(port)))
            connection.send(request.read())
            actual = json.load(connection.getresponse())
            assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    assert actual.pop("suspect") == [pytest.approx(segment, abs=1e-4) for segment in expected.pop("suspect")]
    assert actual == pytest.approx(expected, abs=1e-4) and actual["verdict"] == "fake"
