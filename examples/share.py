"""Publish a detector in a private Hub repository, and load it back: python examples/share.py ADAPTER HUB_ID"""

import sys
from pathlib import Path

from rf_prompt_peft import Detector
from rf_prompt_peft.hub import Destination, push_detectors

repo_id = push_detectors([Path(sys.argv[1])], Destination(sys.argv[2]))
detector = Detector.from_pretrained(repo_id)
print(f"{repo_id} has {detector.model.active_peft_config.num_experts} experts")
