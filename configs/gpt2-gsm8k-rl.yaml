# RL from the model of gpt2-gsm8k-sft.yaml.
#   ds-latent rl --config configs/gpt2-gsm8k-rl.yaml --nproc 2
model:
  path: runs/gpt2-sft/model
data:
  train: data/gsm8k_train.jsonl
  val: data/gsm8k_test.jsonl
run:
  dir: runs/gpt2-rl
prompt:
  max_answer_tokens: 16
  max_explanation_tokens: 48  # The last thought stands for all the steps that remain.
train:
  steps: 20
  batch_size: 8
  lr: 1.0e-5
rl:
  group_size: 8
eval:
  max_problems: 64
