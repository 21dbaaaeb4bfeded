model:
  path: sft-stage-3/model
  explainer: null
  initial_log_variance: -4.0
data:
  train: data.jsonl
  val: null
run:
  dir: rl-stage-2
  seed: 0
  max_minutes: null
train:
  steps: 2
  epochs: null
  batch_size: 2
  lr: 0.01
  lr_schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
latent:
  per_thought: 2
  max_thoughts: 2
prompt:
  template: '{question}

    '
  system: null
  max_answer_tokens: 4
  max_explanation_tokens: 4
sft:
  first_stage: null
  steps_per_stage: null
  epochs_per_stage: null
  reset_optimizer: never
  kl_weight: 0.001
  dropout: false
rl:
  group_size: 4
  updates_per_step: 1
  latent_gradient: pathwise
  temperature: 1.0
  clip: 0.2
  balance: true
reward:
  accuracy: 1.0
  format: 0.5
  coherence: 0.1
  functions:
  - name: support.rewards:shorter
    weight: 1.0
eval:
  every: 200
  max_problems: null
checkpoint:
  every: 500
  every_minutes: 30.0
  keep: 1
engine:
  zero_stage: 2
  precision: fp32
  token_budget: 4096
  decode_token_budget: 32768
  offload_optimizer: false
  gradient_checkpointing: false
  gather_for_decoding: true
  start_seconds: 120.0
  deepspeed: null
