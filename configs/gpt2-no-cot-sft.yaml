# No chain of thought, on GSM8K-Aug.
# NOT RUN at this size; `tools/compare.py baselines` tries it on a small task.
model:
  path: openai-community/gpt2
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-no-cot
train:
  epochs: 25
  batch_size: 128
  lr: 1.0e-4
  lr_schedule: constant
eval:
  every: 1000
latent:
  max_thoughts: 0
sft:
  explainer_weight: 0
