"""Load `rf-prompt serve` with concurrent clients, and compare its scores and throughput with `rf-prompt score`.

Run it on an idle machine. The clients share its cores with the service. Other options are passed to both commands.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx2
import numpy as np
import psutil
import soundfile
from harness import describe_machine

from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.demo import CORPUS_DIRECTORY

COMMAND = [sys.executable, "-m", "rf_prompt_cli"]
MEMORY_INTERVAL_COUNT = 10
BAD_UPLOAD_INTERVAL_SECONDS = 5
MAX_SCORE_DIFFERENCE, MIN_THROUGHPUT_RATIO, MAX_MEMORY_GROWTH = 1e-3, 0.85, 0.05


class Response(NamedTuple):
    path: str
    start: float
    end: float
    body: dict


def run_score_command(detector: str, paths: list[str], options: list[str]) -> tuple[dict[str, dict], float]:
    """Return the result of each path, and the files per second after 8 warm-up files, so without start-up."""
    command = [*COMMAND, "score", detector, *paths[:8], *paths, "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        rows = [(time.perf_counter(), json.loads(line[1:])) for line in process.stdout if line[1:].strip()]
    if len(rows) < len(paths):
        raise SystemExit(f"score failed with status {process.returncode}.")
    return {row["path"]: row for _, row in rows}, len(paths) / (rows[-1][0] - rows[-len(paths) - 1][0])


@contextlib.contextmanager
def run_service(detector: str, options: list[str]) -> Iterator[tuple[str, subprocess.Popen]]:
    """Yield the URL and the process of a service on a free loopback port."""
    command = [*COMMAND, "serve", detector, "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != "RF_PROMPT_TOKEN"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if match := re.match(r"Serving on (\S+)\. ", line):
                    break
            else:
                raise SystemExit(f"serve failed with status {process.wait()}.")
            threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr), daemon=True).start()
            yield match[1], process
        finally:
            process.terminate()
            process.wait()


def create_bad_uploads(limits: dict) -> dict[str, bytes]:
    def encode_silence(seconds: float) -> bytes:
        soundfile.write(file := io.BytesIO(), np.zeros(round(8_000 * seconds), np.int16), 8_000, format="FLAC")
        return file.getvalue()

    return {
        "empty": b"",
        "random bytes": np.random.default_rng(0).bytes(100_000),
        "playlist": b"ffconcat version 1.0\nfile recording.wav\n",
        "silent": encode_silence(2),
        "too long": encode_silence(limits["max_seconds"] + 1),
        "too large": bytes(round(limits["max_megabytes"] * 1e6) + 100_000),
    }


def post_recordings(client: httpx2.Client, paths: list[str], counter: Iterator[int], end: float) -> list[Response]:
    responses = []
    while (start := time.perf_counter()) < end:
        path = paths[next(counter) % len(paths)]
        body = client.post("/v1/score", files={"file": (Path(path).name, Path(path).read_bytes())}).json()
        responses.append(Response(path, start, time.perf_counter(), body))
    return responses


def post_bad_uploads(client: httpx2.Client, uploads: dict[str, bytes], end: float) -> Counter[tuple[str, int]]:
    """Post each upload at least once, and count the status codes by upload."""
    counts: Counter[tuple[str, int]] = Counter()
    for index, (name, content) in enumerate(itertools.cycle(uploads.items())):
        if time.perf_counter() >= end and index >= len(uploads):
            break
        counts[name, client.post("/v1/score", files={"file": (name, content)}).status_code] += 1
        time.sleep(np.clip(end - time.perf_counter(), 0, BAD_UPLOAD_INTERVAL_SECONDS))
    return counts


def sample_memory(process_id: int, end: float) -> list[float]:
    """Return the peak resident megabytes in each of `MEMORY_INTERVAL_COUNT` intervals until `end`."""
    process, peaks = psutil.Process(process_id), []
    for interval_end in np.linspace(time.perf_counter(), end, MEMORY_INTERVAL_COUNT + 1)[1:]:
        peaks.append(process.memory_info().rss / 1e6)
        while time.perf_counter() < interval_end:
            time.sleep(0.25)
            peaks[-1] = max(peaks[-1], process.memory_info().rss / 1e6)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--detector", default="pretrained")
    parser.add_argument("--audio", default=CORPUS_DIRECTORY / "audio", help="a directory (default: the demo's clips)")
    parser.add_argument("--file_count", type=int, default=200, help="the number of files to use from it")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=5)
    args, options = parser.parse_known_args()
    paths = np.random.default_rng(0).permutation(find_audio_files(args.audio))[: args.file_count].tolist()

    expected, rate_before = run_score_command(args.detector, paths, options)
    with (
        run_service(args.detector, options) as (url, process),
        httpx2.Client(base_url=url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(args.clients + 1) as pool,
    ):
        uploads, counter = create_bad_uploads(client.get("/health").json()), itertools.count()
        end = (start := time.perf_counter()) + 60 * args.minutes
        futures = [pool.submit(post_recordings, client, paths, counter, end) for _ in range(args.clients)]
        bad_future = pool.submit(post_bad_uploads, client, uploads, end)
        memory = sample_memory(process.pid, end)
        responses, bad_counts = [response for future in futures for response in future.result()], bad_future.result()
    # The command is timed before and after the service, because a machine's speed drifts.
    command_rate = (rate_before + (rate_after := run_score_command(args.detector, paths, options)[1])) / 2

    service_rate = len(responses) / (max(response.end for response in responses) - start)
    pairs = [(response.body, expected[response.path]) for response in responses]
    mismatch_count = sum(actual.get("verdict") != result["verdict"] for actual, result in pairs)
    difference = max(abs((actual.get("score") or 0) - (result["score"] or 0)) for actual, result in pairs)
    latencies = np.percentile([response.end - response.start for response in responses], [50, 99])
    half = MEMORY_INTERVAL_COUNT // 2
    growth = max(memory[half:]) / max(memory[:half]) - 1
    statuses = ", ".join(f"{name}: {status} ({count}x)" for (name, status), count in bad_counts.items())
    ratio = service_rate / command_rate
    checks = [
        ("Verdicts", f"{mismatch_count} of {len(responses):,} differ from the command's", mismatch_count == 0),
        ("Scores", f"differ by at most {difference:.1e}", difference <= MAX_SCORE_DIFFERENCE),
        ("Throughput", f"{service_rate:.2f} files/s, {ratio:.0%} of the command's", ratio >= MIN_THROUGHPUT_RATIO),
        ("Memory", f"{growth:+.1%} from the first half's peak to the second's", growth <= MAX_MEMORY_GROWTH),
        ("Bad uploads", statuses, all(400 <= status < 500 for _, status in bad_counts)),
        ("Shutdown", f"exit status {process.returncode}", process.returncode == 0),
    ]
    print(f"{describe_machine()}; {args.clients} clients for {args.minutes:g} min, {len(paths)} files")
    print(f"The command: {rate_before:.2f} files/s before the service, {rate_after:.2f} after it")
    print(f"Latency: median {latencies[0]:.2f} s, 99th percentile {latencies[1]:.2f} s")
    print(f"Peak resident MB in consecutive intervals: {', '.join(f'{peak:.0f}' for peak in memory)}")
    print("| Check | Measured | Outcome |\n|---|---|---|")
    for name, measurement, is_passed in checks:
        print(f"| {name} | {measurement} | {'pass' if is_passed else 'FAIL'} |")
    sys.exit(not all(is_passed for *_, is_passed in checks))


if __name__ == "__main__":
    main()
