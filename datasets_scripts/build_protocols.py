"""Build the five protocols as a Hugging Face dataset. Equivalent to `rf-prompt prepare`."""

import sys

from rf_prompt_cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
