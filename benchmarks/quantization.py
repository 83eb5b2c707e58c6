"""Compare one detector's EER and verdicts between float32 and a lower precision, on a pool's clips."""

import argparse
from pathlib import Path

import pandas as pd

from rf_prompt_peft import Detector
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.utils.hardware import disable_heap_trimming


def score_clips(detector_name: str, precision: str, paths: list[Path]) -> pd.DataFrame:
    results = Detector.from_pretrained(detector_name, precision=precision).score(paths, first_window=True)
    return pd.DataFrame([{"score": result.score, "verdict": result.verdict} for result in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("pool", type=Path, help="a CSV with audio_path, label and split")
    parser.add_argument("--precision", choices=("int8", "bfloat16"), default="int8")
    parser.add_argument("--split", default="eval")
    parser.add_argument("--clips", type=int, help="the size of a seeded random sample (default: all clips)")
    args = parser.parse_args()

    disable_heap_trimming()
    pool = pd.read_csv(args.pool)
    rows = pool[pool["split"] == args.split].sample(frac=1, random_state=0)[: args.clips]
    paths = [args.pool.parent / path for path in rows["audio_path"]]
    reference, quantized = (score_clips(args.detector, name, paths) for name in ("float32", args.precision))
    is_scored = reference["score"].notna().to_numpy()
    reference, quantized, labels = reference[is_scored], quantized[is_scored], rows["label"].to_numpy()[is_scored]
    for precision, table in (("float32", reference), (args.precision, quantized)):
        print(f"{precision}: EER {equal_error_rate(table['score'].to_numpy(), labels):.2%}")
    differences = (quantized["score"] - reference["score"]).abs()
    print(f"{(quantized['verdict'] != reference['verdict']).sum()} of {len(labels)} verdicts differ.")
    print(
        f"The scores differ by {differences.mean():.3f} on average and by at most {differences.max():.3f}. "
        f"Their standard deviation is {reference['score'].std():.2f}."
    )


if __name__ == "__main__":
    main()
