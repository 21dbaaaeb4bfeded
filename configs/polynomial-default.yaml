# Polynomial iteration from scratch, with forced codes.
#
#   ds-latent task polynomial task --modulus 41 --length 8
#   ds-latent sft --config configs/polynomial-default.yaml --model.path task/model \
#     --data.train task/sft.jsonl --data.val task/val.jsonl --run.dir runs/polynomial --nproc 2
model:
  explainer_layers: 1
latent:
  per_thought: 1
  max_thoughts: 16
prompt:
  max_answer_tokens: 4
  max_explanation_tokens: 3
train:
  epochs: 24
  batch_size: 128
  lr: 1.0e-3
  warmup_steps: 20
sft:
  forced_share: 1
parts:
  # A step is a bare number, which does not show how far into the question it is.
  latent: {name: "ds_latent.parts:CodeHead", numbered: true}
eval:
  every: 250
engine:
  precision: fp32
  token_budget: 16384
