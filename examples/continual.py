"""Learn a dataset's tasks one after another. This is `rf-prompt train`, as a script that Accelerate can launch.

accelerate launch examples/continual.py                                 # the demo
accelerate launch examples/continual.py --dataset DIR --output_dir OUT  # the paper's recipe
"""

import sys

from rf_prompt_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
