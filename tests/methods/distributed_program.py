"""Executes several runs in one launch, and saves each rank's final weights and method state for each run."""

import json
import sys
from pathlib import Path

import torch

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.training import ContinualArguments, RunArguments, run, run_continual
from rf_prompt_peft.training.learner import Learner
from rf_prompt_peft.training.options import build_arguments

state_directory, original_score = Path(sys.argv[1]), Learner.score_clips


def save_state_and_score(learner, clips):
    name = f"{Path(learner.args.output_dir).name}-{learner.args.process_index}.pt"
    torch.save(learner.model.state_dict() | learner.method.state_dict(), state_directory / name)
    return original_score(learner, clips)


Learner.score_clips = save_state_and_score
run.write_run_report = lambda *_: None
for command in json.loads(sys.argv[2]).values():
    flags = zip(command, [*command[1:], "--"], strict=True)
    options = {flag[2:]: value.startswith("--") or value for flag, value in flags if flag.startswith("--")}
    run_continual(*build_arguments((RunArguments, ContinualArguments, PromptSettings), options))
torch.distributed.destroy_process_group()
