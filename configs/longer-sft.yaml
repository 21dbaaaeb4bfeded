# Worked steps for at most three operations; longer-rl.yaml then has answers for up to six.
#
#   ds-latent task arithmetic task --length 6 --worked-length 3 --worked 4000 --layers 3
#   ds-latent sft --config configs/longer-sft.yaml
#   ds-latent rl --config configs/longer-rl.yaml
model:
  path: task/model
  explainer_layers: 1
data:
  train: task/sft.jsonl
  val: task/val.jsonl
run:
  dir: runs/longer-sft
latent:
  max_thoughts: 6
prompt:
  max_answer_tokens: 4
  max_explanation_tokens: 10
train:
  steps: 900
  batch_size: 64
  lr: 2.0e-3
  warmup_steps: 20
sft:
  method: packed-tokens
  stretch: true
  explainer_weight: 1
eval:
  every: 300
engine:
  precision: fp32
