"""The settings of the demo: a small run on the corpus that ships with the package."""

import shlex
from pathlib import Path

CORPUS_DIRECTORY = Path(__file__).parent / "demo_corpus"

# Tuned on the dev splits.
SETTINGS = {
    "dataset": str(CORPUS_DIRECTORY),
    "model_name_or_path": "facebook/wav2vec2-base-960h",
    "num_layers": 2,
    "num_train_epochs": 8,
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-3,
    "output_dir": "runs/demo",
}


def format_next_steps(output_dir: str) -> str:
    """Return the commands to try after the demo."""
    adapter = shlex.quote(str(Path(output_dir, "adapter")))
    return (
        "\nThis corpus is tiny, so these metrics are no benchmark and the detector is only an example. Try it:\n"
        f"  rf-prompt score {adapter} RECORDING.wav\n"
        "Then train on your own data:\n"
        "  rf-prompt train --dataset DIR --output_dir OUT"
    )
