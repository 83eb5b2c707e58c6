# The paper's main run (Tables 1 and 7), in float32 as the authors ran it. docs/speed.md estimates its time and disk.
#   accelerate launch examples/continual.py --config examples/configs/paper.yaml --data_root CORPORA
dataset: rfprompt_protocols_seed2026.zip  # from protocols/ in github.com/xieyuankun/RF-Prompt
protocol: rami
model_name_or_path: facebook/wav2vec2-xls-r-300m
method: rf_prompt
precision: float32
num_train_epochs: 50
per_device_train_batch_size: 32
learning_rate: 1.0e-4
min_learning_rate: 1.0e-6
weight_decay: 5.0e-4
seed: 2026
cache_max_gb: 42  # one task's train and dev clips, and all eval clips
output_dir: runs/paper
