"""Train a detector on one more generator: python examples/learn.py DETECTOR REAL_DIR FAKE_DIR NAME OUT"""

import sys

from rf_prompt_peft.training import ContinualArguments, TeachArguments, teach

detector, real, fake, name, output_dir = sys.argv[1:]
results = teach(
    TeachArguments(real=real, fake=fake, name=name, detector=detector),
    ContinualArguments(output_dir=output_dir, num_train_epochs=8, per_device_train_batch_size=8, learning_rate=1e-3),
)
task_eer = results["eers"][0]
print(f"EER on {name}: {task_eer['before']:.1f}% before, {task_eer['after']:.1f}% after")
