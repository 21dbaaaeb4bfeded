# ATP-Latent's published RL recipe (arXiv 2601.21598). NOT RUN by this project.
model:
  path: runs/llama-sft/model
data:
  train: data/gsm8k_aug_rl.json  # Problems that SFT did not see; how many is not known to us.
  val: data/gsm8k_aug_valid.json
run:
  dir: runs/llama-rl
latent:
  max_thoughts: 10
prompt:
  max_answer_tokens: 16
  max_explanation_tokens: 16
train:
  epochs: 1
  batch_size: 16
  lr: 1.0e-6
  weight_decay: 0.01
  max_grad_norm: 1.0
rl:
  latent_gradient: score
  head_lr_factor: 1
  group_size: 8
  updates_per_step: 8
  temperature: 1.0
  clip: 0.2
reward:
  accuracy: 1.0
  format: 0.5
  coherence: 0.1
