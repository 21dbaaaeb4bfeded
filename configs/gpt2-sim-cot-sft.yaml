# SIM-CoT (arXiv 2509.20317) on GSM8K-Aug, with the authors' settings. NOT RUN at this size.
# It goes on from the model of gpt2-coconut-sft.yaml, to epoch 35 of the two together.
model:
  path: runs/gpt2-coconut/model
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-sim-cot
eval:
  every: 1000
engine:
  precision: fp32
train:
  epochs: 10
  batch_size: 64
  lr: 1.0e-4
  lr_schedule: constant
  max_grad_norm: 1.0e+9  # No clipping.
sft:
  method: sim-cot
  dropout: true
  first_stage: 3
  epochs_per_stage: 3
  reset_optimizer: epoch
prompt:
  max_explanation_tokens: 48  # The last thought stands for all the steps that remain.
