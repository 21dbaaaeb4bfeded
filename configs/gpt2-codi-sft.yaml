# CODI (arXiv 2502.21074) on GSM8K-Aug, with the authors' settings. NOT RUN at this size.
model:
  path: openai-community/gpt2
  lora_rank: 128
  lora_alpha: 32
data:
  train: data/gsm8k_aug_train.txt
  val: data/gsm8k_aug_valid.txt
run:
  dir: runs/gpt2-codi
eval:
  every: 1000
train:
  epochs: 40
  batch_size: 128
  lr: 3.0e-3
  warmup_steps: 3600  # 3% of the run.
  weight_decay: 0.1
  max_grad_norm: 2
sft:
  method: codi
