# The demo's RL. The demo adds the paths.
train:
  steps: 500
  batch_size: 64
  lr: 3.0e-4
  lr_schedule: cosine
  warmup_steps: 10
rl:
  objective: likelihood
eval:
  every: 100
engine:
  precision: fp32
