# Answers alone, for longer problems than were ever worked. longer-sft.yaml has the commands.
model:
  path: runs/longer-sft/model
data:
  train: [task/rl.jsonl, task/sft.jsonl]
  val: task/val.jsonl
run:
  dir: runs/longer-rl
train:
  steps: 400
  batch_size: 64
  lr: 3.0e-4
  lr_schedule: cosine
  warmup_steps: 20
rl:
  objective: self-training
eval:
  every: 100
engine:
  precision: fp32
