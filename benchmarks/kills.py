"""Inject faults into runs at random points, resume them, and compare every file with an uninterrupted run's.

    python benchmarks/kills.py [--kills 3] [--seed 0] [CASE ...]

A fault is triggered by the run's CPU time, which covers all code, or by its count of file operations, which covers the
saves and the transitions between tasks. A full disk is simulated by a file size limit. It needs Unix.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from tqdm.auto import tqdm

sys.path.append(str(Path(__file__).parents[1] / "tests"))

# The expected exit status and message for each kind of fault.
_EXPECTED_EXITS = {"SIGKILL": (-signal.SIGKILL, ""), "SIGINT": (130, "interrupted."), "full disk": (1, "disk is full")}
FAULT_KINDS = tuple(_EXPECTED_EXITS)
_FILE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_TIMEOUT_SECONDS = 300
_BY_STEPS = "eval_strategy=steps save_strategy=steps logging_strategy=steps eval_steps=3 save_steps=3 logging_steps=3"

# Importing takes longer than a run, so a fork server imports once and forks every process.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    ["rf_prompt_peft.training", "rf_prompt_peft.report.page", "transformers.models.wav2vec2.modeling_wav2vec2"]
)


@dataclass(frozen=True)
class Fault:
    kind: str
    # The fault is triggered after `delay` units of `seconds` or `operations`.
    unit: str
    delay: float
    rank: int = 0
    max_file_bytes: int = 0


@dataclass(frozen=True)
class Outcome:
    status: int
    stderr: str = ""
    seconds: float = 0
    operations: int = 0


def run_command(command: list[str], process_count: int = 1, fault: Fault | None = None) -> list[Outcome]:
    """Run `rf-prompt` without a launcher, so each rank must exit by itself when another one fails."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    group |= {"WORLD_SIZE": str(process_count), "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(process_count):
            environment = group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if process_count > 1 else {}
            receiver, sender = _FORK_SERVER.Pipe(duplex=False)
            rank_fault = fault if fault and fault.rank == rank else None
            process = _FORK_SERVER.Process(target=_run_rank, args=(command, environment, rank_fault, sender))
            process.start()
            stack.callback(process.kill)
            sender.close()
            workers.append((process, stack.enter_context(receiver)))
        return [_receive_outcome(*worker) for worker in workers]


def _receive_outcome(process: BaseProcess, receiver: Connection) -> Outcome:
    assert receiver.poll(_TIMEOUT_SECONDS), f"A process did not exit within {_TIMEOUT_SECONDS} s."
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return Outcome(process.exitcode)
    finally:
        process.join(_TIMEOUT_SECONDS)


def _run_rank(command: list[str], environment: dict[str, str], fault: Fault | None, sender: Connection) -> None:
    from torch import distributed

    from rf_prompt_cli import main

    os.environ.update(environment)
    # tqdm's default lock is a semaphore, which a killed process would leak.
    tqdm.set_lock(threading.RLock())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
    output_dir, operation_count, start_time = command[command.index("--output_dir") + 1], 0, time.process_time()

    # `unlearn` and `merge` stage their files beside the output directory.
    prefixes = output_dir, str(Path(output_dir).with_name(f".{Path(output_dir).name}"))

    def trigger_fault() -> None:
        if fault.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault.max_file_bytes, fault.max_file_bytes))
        else:
            os.kill(os.getpid(), getattr(signal, fault.kind))

    def count_operation(event: str, arguments: tuple) -> None:
        nonlocal operation_count
        # rmtree passes names without a directory.
        if (event == "open" or event in _FILE_EVENTS) and (
            str(arguments[0]).startswith(prefixes) or (event != "open" and os.sep not in str(arguments[0]))
        ):
            operation_count += 1
            if fault and fault.unit == "operations" and operation_count == int(fault.delay) + 1:
                trigger_fault()

    def trigger_after_delay() -> None:
        # Before the rendezvous, only a launcher could tell a rank that another one has died.
        while environment and not distributed.is_initialized():
            time.sleep(0.001)
        while (remaining := start_time + fault.delay - time.process_time()) > 0:
            time.sleep(max(remaining, 0.001))
        trigger_fault()

    sys.addaudithook(count_operation)
    if fault and fault.unit == "seconds":
        threading.Thread(target=trigger_after_delay, daemon=True).start()
    try:
        status = main(command)
    except KeyboardInterrupt:  # The signal arrived outside the command's handler.
        status = 130
        print("interrupted.", file=sys.stderr)
    except Exception as error:
        status = 1
        print(repr(error), file=sys.stderr)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sender.send(Outcome(status, sys.stderr.getvalue(), time.process_time() - start_time, operation_count))


def read_files(directory: Path) -> dict[Path, bytes]:
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def inject_faults(
    command: list[str], scratch: Path, fault_count: int, seed: str, process_count: int = 1
) -> Iterator[Fault]:
    """Yield each fault that stopped the command. Assert that none corrupts a file or changes the final result."""
    rng, output_dir, cache_dir = random.Random(seed), scratch / "out", scratch / "cache"
    command = [
        *command,
        f"--cache_dir={cache_dir}",
        "--num_threads=1",
        "--disable_tqdm",
        "--output_dir",
        str(output_dir),
    ]
    baseline = run_command(command, process_count)
    assert not any(outcome.status for outcome in baseline), baseline
    expected, first_kind_index, injected_count = read_files(output_dir), rng.randrange(len(FAULT_KINDS)), 0

    while injected_count < fault_count:
        for directory in (output_dir, cache_dir):
            shutil.rmtree(directory, ignore_errors=True)
        # One run gets several faults. Each resumption proceeds to the next of these fractions of the baseline.
        fractions = sorted(rng.random() for _ in range(fault_count - injected_count))
        for previous, fraction in zip([0, *fractions], fractions, strict=False):
            kind = FAULT_KINDS[(first_kind_index + injected_count) % len(FAULT_KINDS)]
            unit = rng.choice(["seconds", "operations"])
            rank = 0 if kind == "full disk" else rng.randrange(process_count)
            delay = (fraction - previous) * getattr(baseline[rank], unit)
            fault = Fault(kind, unit, delay, rank, max_file_bytes=int(2 ** rng.uniform(0, 21)))
            outcome = run_command(command, process_count, fault)[rank]
            _check_atomicity(read_files(output_dir), expected, fault)
            if outcome.status == 0:
                break
            status, message = _EXPECTED_EXITS[kind]
            assert outcome.status == status and message in outcome.stderr, (fault, outcome)
            injected_count += 1
            yield fault
        outcomes = run_command(command, process_count)
        assert not any(outcome.status for outcome in outcomes), outcomes
        actual = read_files(output_dir)
        differing = [path for path in actual | expected if actual.get(path) != expected.get(path)]
        assert not differing, f"These files differ from the uninterrupted run's: {differing}"


def kill_at_each_operation(command: list[str], scratch: Path) -> int:
    """Kill `unlearn` or `merge` at each file operation, and repeat it. Return the number of kills."""
    command = [*command, "--output_dir", str(output_dir := scratch / "out")]
    (baseline,) = run_command(command)
    assert baseline.status == 0, baseline
    expected = read_files(scratch)
    for delay in range(baseline.operations):
        shutil.rmtree(scratch)
        (outcome,) = run_command(command, fault=Fault("SIGKILL", "operations", delay))
        assert outcome.status == -signal.SIGKILL, (delay, outcome)
        assert not output_dir.exists() or read_files(scratch) == expected, delay
        assert run_command(command)[0].status == 0 and read_files(scratch) == expected, delay
    return baseline.operations


def _check_atomicity(actual: dict[Path, bytes], expected: dict[Path, bytes], fault: Fault) -> None:
    """Assert that a file with its final name has its final content, and that an adapter with a config is complete."""
    for path in actual.keys() & expected.keys():
        assert actual[path] == expected[path], (fault, path)
        if path.name == "adapter_config.json":
            files = {file for file in expected if file.parent == path.parent and file.name != "results.json"}
            assert files <= actual.keys(), (fault, files - actual.keys())


def create_cases(scratch: Path) -> dict[str, tuple[list[str], int]]:
    """Write the inputs, and return each case's command, without --output_dir, and its process count."""
    import tiny

    from rf_prompt_peft.methods import METHODS

    dataset, backbone, base_run = tiny.write_dataset(scratch / "dataset"), scratch / "backbone", scratch / "base"
    tiny.create_backbone(**tiny.LOW_FRAME_RATE).save_pretrained(backbone)
    train = tiny.build_train_command(dataset, backbone, base_run, "--cache_max_gb", 0, "--method", "rf_prompt_memory")
    assert run_command(train)[0].status == 0
    train = train[: train.index("--output_dir")]
    options = "--num_train_epochs 3 --per_device_train_batch_size 2 --learning_rate 1e-3 --precision float32 --use_cpu"
    train += options.split()
    learn_options = [*tiny.write_recordings(scratch), "--name", "new", "--allow_contradiction", *options.split()]
    learn = ["learn", f"{base_run}/adapter", *learn_options, "--check", str(dataset)]
    return {
        **{method: ([*train, "--method", method], 1) for method in METHODS},
        "distillation": ([*train, "--real_loss", "distillation"], 1),
        "augmentation": ([*train, "--augmentation_copies", "2"], 1),
        "bfloat16": ([*train, "--precision", "bfloat16"], 1),
        "by-steps": ([*train, "--max_steps", "7", *(f"--{option}" for option in _BY_STEPS.split())], 1),
        "learn": (learn, 1),
        "learn-new": (["learn", *learn_options, "--model_name_or_path", str(backbone), "--num_layers", "2"], 1),
        **{f"{name}-2": ([*train, "--method", name], 2) for name in ("rf_prompt", "ewc", "smope")},
        "learn-2": (learn, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", metavar="CASE", nargs="*", help="a method or another case; default: all")
    parser.add_argument("--kills", type=int, default=3, help="the number of faults per case")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        cases = create_cases(Path(scratch))
        if unknown := set(args.cases) - set(cases):
            parser.error(f"unknown cases: {', '.join(unknown)}; choose from {', '.join(cases)}")
        for name in args.cases or cases:
            (command, process_count), seed = cases[name], f"{args.seed} {name}"
            for fault in inject_faults(command, Path(scratch, "cases", name), args.kills, seed, process_count):
                print(f"{name}: {fault.kind} on rank {fault.rank} after {fault.delay:.4g} {fault.unit}", flush=True)
                counts[fault.kind] += 1
    print(f"{counts.total()} faults changed no file: {dict(counts)}")
