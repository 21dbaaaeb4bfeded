# The demo's RL. The demo adds the paths.
prompt:
  max_answer_tokens: 4
train:
  steps: 600
  batch_size: 16
  lr: 1.0e-4
rl:
  group_size: 8
eval:
  every: 200
engine:
  precision: fp32
