"""Calls `teach` with a list of the paths in real/, and an audio column that embeds the files in fake/."""

import sys
from pathlib import Path

import torch
from datasets import Audio, Dataset

from rf_prompt_peft.training import ContinualArguments, TeachArguments, teach

items = [{"bytes": path.read_bytes(), "path": None} for path in sorted(Path("fake").iterdir())]
column = Dataset.from_dict({"audio": items}).cast_column("audio", Audio())["audio"]
real = sorted(Path("real").iterdir())
request = TeachArguments(real, column, "new", model_name_or_path=sys.argv[1], augmentation_copies=1)
teach(request, ContinualArguments("out", precision="float32", use_cpu=True))
torch.distributed.destroy_process_group()
