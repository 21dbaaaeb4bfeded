# CODI on polynomial iteration, with the settings of Liang and Pan (arXiv 2602.00449).
# `python tools/published.py codi` sets its curves beside theirs.
train:
  epochs: 1000
  batch_size: 256
  lr: 3.0e-4
  warmup_steps: 900  # 3% of the run at length 3.
  weight_decay: 0.1
  max_grad_norm: 2
sft:
  method: codi
  dropout: true
parts:
  latent: {name: "ds_latent.parts:ProjectionHead", inner: 256}
prompt:
  max_answer_tokens: 4
eval:
  every: 1000
engine:
  precision: fp32
  token_budget: 16384
