# SIM-CoT (arXiv 2509.20317) on GSM8K-Aug.
# NOT RUN at this size; `tools/compare.py baselines` tries it on a small task.
model:
  path: openai-community/gpt2
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-sim-cot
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
prompt:
  max_explanation_tokens: 48  # The last thought stands for all the steps that remain.
