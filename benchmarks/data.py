"""Time `rf-prompt prepare`, `rf-prompt evaluate` and loading a dataset, on synthetic tables and empty audio files.

Usage: python benchmarks/data.py [growth] [corpora] [oversized]

Times are CPU seconds, without the imports. `growth` compares the paper's 78,000 rows with ten times as many.
"""

import contextlib
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

ROW_COUNTS = (78_000, 780_000)
SCRIPT_TEMPLATE = """
import resource, time
from datasets import load_dataset
from rf_prompt_cli import main
from rf_prompt_peft.data import load_tasks

start = time.process_time()
{code}
print(time.process_time() - start, start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""
# The row processing of `train` before its first step. The files are empty, so each path serves as its digest.
TRAINING_STARTUP = """
from rf_prompt_peft.features import keys
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.runs.settings import get_dataset_settings

keys._check_first_window = lambda path: (path, False)
tasks = load_tasks('out')
digests = keys.compute_audio_digests(clip.path for task in tasks for clip in (*task.train, *task.dev, *task.eval))
get_dataset_settings(tasks, digests)
FeatureCache('cache').reserve_entries(digests.values(), 420_000)
"""


class Cost(NamedTuple):
    seconds: float
    import_seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s{self.gigabytes:5.1f} GB"


def measure_cost(code: str) -> Cost:
    process = subprocess.run([sys.executable, "-c", SCRIPT_TEMPLATE.format(code=code)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return Cost(*map(float, process.stdout.split()[-3:]))


def create_command_code(line: str, status: int = 0) -> str:
    return f"assert main({line.split()}) == {status}"


def print_cost(title: str, code: str) -> None:
    print(f"{title:<44}{measure_cost(code)}", flush=True)


def create_empty_files(paths: pd.Series) -> None:
    for directory in paths.str.replace(r"/[^/]*$", "", regex=True).unique():
        Path(directory).mkdir(parents=True, exist_ok=True)
    for path in paths:
        Path(path).touch()


def write_pool(row_count: int) -> None:
    """Write `row_count` clips as a pool, as a score file, and as task directories of 7,800 clips each."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"utt_id": np.arange(row_count).astype(str), "label": rng.integers(2, size=row_count)})
    generator = rng.integers(100, size=row_count)
    rows = rows.assign(
        audio_path="audio/" + rows["utt_id"] + ".flac",
        dataset=rng.choice(list("abcd"), row_count),
        generator=generator,
        mechanism=generator % 4,
        split=rng.choice(["train", "dev", "eval", "eval"], row_count),
    )
    rows.to_csv("pool.csv", index=False)
    create_empty_files(rows["audio_path"])
    rows.assign(score=rng.normal(size=row_count) - 2 * rows["label"])[["utt_id", "score"]].to_csv(
        "scores.csv", index=False
    )
    for (task, split), clips in rows.groupby([rows.index // 7_800, "split"]):
        Path(f"tasks/{task}").mkdir(parents=True, exist_ok=True)
        clips.to_csv(f"tasks/{task}/{split}.csv", index=False)


def benchmark_growth() -> None:
    workloads = {
        "prepare --pool": create_command_code("prepare --pool pool.csv --output_dir out"),
        "load_tasks, prepared": "load_tasks('out')",
        "load_tasks, 7,800 rows per task directory": "load_tasks('tasks', data_root='.')",
        "start of train, without decoding": TRAINING_STARTUP,
        "evaluate --key": create_command_code("evaluate scores.csv --key pool.csv --subset all"),
    }
    costs = []
    for row_count in ROW_COUNTS:
        write_pool(row_count)
        costs.append([measure_cost(code) for code in workloads.values()])
    small_count, large_count = ROW_COUNTS
    print(f"{'':<44}{small_count:>11,} rows{large_count:>11,} rows  time for {large_count // small_count}x the rows")
    for title, small, large in zip(workloads, *costs, strict=True):
        print(f"{title:<44}{small}{large}{large.seconds / small.seconds:7.1f}x", flush=True)


def benchmark_corpora() -> None:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests/mock_corpora.py"))["write_corpora"](Path())
    prepare_command = "prepare --data_root . --output_dir out"
    measure_cost(create_command_code(f"{prepare_command} --skip_audio_check"))
    create_empty_files(pd.read_parquet("out/rami")["path"])
    print_cost("prepare, four corpora", create_command_code(prepare_command))
    protocols = ["rami", *(f"protocol_{number}" for number in "1234")]
    print_cost(
        "load_dataset, five protocols", f"for name in {protocols}: load_dataset('out', name, cache_dir='cache')"
    )


def benchmark_oversized() -> None:
    with Path("huge.csv").open("wb") as file:
        file.truncate(20 * 10**9)
    print_cost("rejecting a table of 20 GB", create_command_code("evaluate huge.csv", status=1))
    Path("long.csv").write_text("id,label,score\n" + "a,0,1\n" * 20_000_000)
    print_cost("rejecting 60 million cells", create_command_code("evaluate long.csv", status=1))


if __name__ == "__main__":
    benchmarks = {"growth": benchmark_growth, "corpora": benchmark_corpora, "oversized": benchmark_oversized}
    if not benchmarks.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    baseline = measure_cost("")
    print(
        f"The imports take {baseline.import_seconds:.1f} s more, and {baseline.gigabytes:.1f} GB of each peak.",
        flush=True,
    )
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            benchmarks[name]()
