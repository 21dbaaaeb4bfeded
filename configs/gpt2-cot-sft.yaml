# Text chain of thought on GSM8K-Aug, with the authors' settings. NOT RUN at this size.
model:
  path: openai-community/gpt2
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-cot
eval:
  every: 1000
engine:
  precision: fp32
train:
  epochs: 25
  batch_size: 128
  lr: 1.0e-4
  lr_schedule: constant
  max_grad_norm: 1.0e+9  # No clipping.
sft:
  method: cot
  dropout: true
