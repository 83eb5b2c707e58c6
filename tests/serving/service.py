"""A real server on a free loopback port, and recordings to upload to it."""

import contextlib
import io
import threading
import time

import httpx2
import soundfile
from detection.signals import ToneScorer
from speech import create_labeled_speech

from rf_prompt_peft.serving.app import create_app
from rf_prompt_peft.serving.server import bind_socket, create_server, get_url
from rf_prompt_peft.serving.settings import ServiceSettings

TIMEOUT_SECONDS = 120
TOKEN = "0123456789abcdef"


class BlockingScorer(ToneScorer):
    """Records each batch's size, and waits for `is_released` before it scores the batch."""

    def __init__(self):
        super().__init__()
        self.batch_sizes, self.is_released = [], threading.Event()

    def score_windows(self, windows):
        self.batch_sizes.append(len(windows))
        assert self.is_released.wait(TIMEOUT_SECONDS)
        return super().score_windows(windows)


@contextlib.contextmanager
def run_service(detector, **settings):
    """Yield a client of a new server, which stops on exit."""
    defaults = {"max_megabytes": 5, "max_seconds": 60, "max_requests": 32}
    server = create_server(create_app(detector, ServiceSettings(**defaults | settings)))
    with bind_socket("127.0.0.1", 0, has_token=False) as listener:
        listener.listen()
        url = get_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with create_client(url) as client:
                assert client.get("/health").status_code == 200
                yield client
        finally:
            server.should_exit = True
            thread.join()


def create_client(url):
    return httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)


def encode_audio(samples, file_format="WAV", rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=file_format)
    return file.getvalue()


def encode_speech(label=0, seed=0, seconds=1.0):
    return encode_audio(create_labeled_speech(label, seed, seconds))


def post_file(client, content, name="a.wav", **options):
    return client.post("/v1/score", files={"file": (name, content)}, **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition did not become true."
        time.sleep(0.02)
    return value


def wait_for_request_count(client, count):
    wait_until(lambda: client.get("/health").json()["request_count"] == count)
