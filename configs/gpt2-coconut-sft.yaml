# Coconut (arXiv 2412.06769) on GSM8K-Aug.
# NOT RUN at this size; `tools/compare.py baselines` tries it on a small task.
model:
  path: openai-community/gpt2
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-coconut
train:
  epochs: 25
  batch_size: 128
  lr: 1.0e-4
  lr_schedule: constant
eval:
  every: 1000
latent:
  heads: false
  per_thought: 2
  max_thoughts: 3
sft:
  first_stage: 0
  epochs_per_stage: 3
  reset_optimizer: stage
  explainer_weight: 0
