model:
  path: base
  explainer: null
  initial_log_variance: -4.0
  lora_rank: null
  lora_alpha: null
data:
  train: data.jsonl
  val: null
  columns: null
  val_columns: null
  val_share: 0.25
  rl_share: 0.25
  split_seed: 0
run:
  dir: sft-fixed-count
  seed: 0
  max_minutes: null
  trackers: []
  accept_edited_code: false
train:
  steps: 2
  epochs: null
  batch_size: 4
  lr: 0.01
  lr_schedule: cosine
  warmup_steps: 0
  weight_decay: 0.01
  max_grad_norm: 1.0
latent:
  per_thought: 2
  max_thoughts: 2
  heads: true
prompt:
  template: '{question}

    '
  system: null
  max_answer_tokens: 6
  max_explanation_tokens: 4
sft:
  first_stage: 1
  last_stage: null
  steps_per_stage: null
  epochs_per_stage: null
  reset_optimizer: never
  explainer_weight: 0.0
  kl_weight: 0.001
  dropout: false
rl:
  group_size: 8
  updates_per_step: 1
  epochs: 1
  latent_gradient: pathwise
  head_lr_factor: null
  temperature: 1.0
  clip: 0.2
  clip_high: null
  scale_advantages: true
  loss_average: rollout
  kl_weight: 0.0
  balance: true
reward:
  accuracy: 1.0
  format: 0.5
  coherence: 0.1
  thought_penalty: 0.0
  matcher: null
  functions: []
parts:
  latent: null
  stop_rule:
    name: ds_latent.parts:FixedCount
    options: {}
  loop: null
  losses: []
  method: null
  callbacks: []
eval:
  every: 200
  max_problems: null
checkpoint:
  every: 500
  every_minutes: 30.0
  keep: 2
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
