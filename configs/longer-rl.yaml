# Answers alone, for longer problems than were ever worked. longer-sft.yaml has the commands.
model:
  path: runs/longer-sft/model
data:
  train: task/rl.jsonl
  val: task/val.jsonl
run:
  dir: runs/longer-rl
train:
  steps: 150
  batch_size: 64
  lr: 5.0e-5
  lr_schedule: cosine
  warmup_steps: 20
rl:
  objective: likelihood
eval:
  every: 50
engine:
  precision: fp32
