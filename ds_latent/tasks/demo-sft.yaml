# The demo's SFT. The demo adds the paths.
latent:
  per_thought: 2
  max_thoughts: 3
prompt:
  max_answer_tokens: 4
  max_explanation_tokens: 10
train:
  steps: 1200
  batch_size: 64
  lr: 2.0e-3
  warmup_steps: 20
sft:
  method: forced-codes
eval:
  every: 200
engine:
  precision: fp32
