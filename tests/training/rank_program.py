"""`rf-prompt train`, which also records each rank's final weights and the number of clips that it scored."""

import sys
from pathlib import Path

import torch

from rf_prompt_cli import main
from rf_prompt_peft.training import run
from rf_prompt_peft.training.learner import Learner

record_directory, original_score = Path(sys.argv[1]), Learner.score_clips


def score_and_record(learner, clips):
    sizes = []
    with learner.model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output.logits))):
        scores = original_score(learner, clips)
    record = {"world_size": learner.args.world_size, "weights": learner.model.state_dict(), "clip_count": sum(sizes)}
    torch.save(record, record_directory / f"rank-{learner.args.process_index}.pt")
    return scores


Learner.score_clips = score_and_record
run.write_run_report = lambda *_: None
sys.exit(main(sys.argv[2:]))
