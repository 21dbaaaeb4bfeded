# ATP-Latent's published SFT recipe (arXiv 2601.21598). NOT RUN by this project.
# It needs GSM8K-Aug in Coconut's layout, and access to the gated Llama weights.
model:
  path: meta-llama/Llama-3.2-1B-Instruct
  initial_log_variance: 0  # Our guess: an ordinary linear layer starts near 0.
data:
  train: data/gsm8k_aug_sft.json  # Hold the RL problems out; the published split is not known to us.
  val: data/gsm8k_aug_valid.json
run:
  dir: runs/llama-sft
latent:
  per_thought: 2
  max_thoughts: 10
train:
  epochs: 15
  batch_size: 256  # Published: 32 a device. Eight devices are our guess.
  lr: 1.0e-4
  lr_schedule: constant
  weight_decay: 0.01
sft:
  method: atp-latent
  first_stage: 1
  epochs_per_stage: 2
  reset_optimizer: epoch
  kl_weight: 0.001
eval:
  every: 1000
checkpoint:
  every: 1000
