"""`python -m rf_prompt_cli`, the form that `torchrun` and `accelerate launch` start."""

import sys

from rf_prompt_cli import main

if __name__ == "__main__":
    sys.exit(main())
