"""Print a memory's seconds per file as JSON. It uses only the API that commit f7352df also has."""

import argparse
import json
import timeit
from pathlib import Path

from peft import get_peft_model
from transformers import AutoModel

from rf_prompt_peft import Detector, RFPromptConfig

REPEAT_COUNT = 2


def time_detector(adapter: Path, precision: str, paths: list[Path]) -> float:
    detector = Detector.from_pretrained(adapter, precision=precision)
    detector.score(paths[:4], first_window=True)
    return min(timeit.repeat(lambda: detector.score(paths, first_window=True), number=1, repeat=REPEAT_COUNT)) / len(
        paths
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio_directory", type=Path, help="has the files dev-*.flac")
    parser.add_argument("backbone")
    parser.add_argument("adapters", type=Path, nargs="+", help="a missing one is created, as a default memory")
    parser.add_argument("--precisions", nargs="+", default=["auto"])
    args = parser.parse_args()

    for adapter in args.adapters:
        if not adapter.exists():
            config = RFPromptConfig(memory=True, prompts="none", head="none")
            get_peft_model(AutoModel.from_pretrained(args.backbone), config).save_pretrained(adapter)
    paths = sorted(args.audio_directory.glob("dev-*.flac"))
    print(json.dumps([[time_detector(adapter, name, paths) for name in args.precisions] for adapter in args.adapters]))


if __name__ == "__main__":
    main()
