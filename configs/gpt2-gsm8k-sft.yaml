# GPT-2 on raw GSM8K, small enough for two processor cores. docs/results.md says where the data goes.
#   ds-latent sft --config configs/gpt2-gsm8k-sft.yaml --nproc 2
model:
  path: openai-community/gpt2
data:
  train: data/gsm8k_train.jsonl
  val: data/gsm8k_test.jsonl
run:
  dir: runs/gpt2-sft
latent:
  per_thought: 2
  max_thoughts: 3
prompt:
  max_answer_tokens: 48
train:
  steps: 300
  batch_size: 8
  lr: 2.0e-4
  warmup_steps: 10
sft:
  method: atp-latent
  steps_per_stage: 60
eval:
  every: 100
  max_problems: 64
