# Each study changes the recipes of tasks.py. A new idea goes in ideas.py, as a reward or a part.
screen:
  tasks: [demo, long]
  split: val
  settings: {train.steps: 200, train.lr: 1.0e-4, eval.every: 50, rl.head_lr_factor: 1}
  variants:
    published: {rl.latent_gradient: score, rl.updates_per_step: 8, train.lr: 1.0e-6}
    score: {rl.latent_gradient: score}
    none: {rl.latent_gradient: none}
    mixed: {rl.latent_gradient: mixed}
    pathwise: {}
    pathwise, heads 10 times faster: {rl.head_lr_factor: 10}
    pathwise, heads 10 times slower: {rl.head_lr_factor: 0.1}
    pathwise, faster: {train.lr: 3.0e-4}
    pathwise, faster but for the heads: {train.lr: 3.0e-4, rl.head_lr_factor: 0.1}

confirm:
  tasks: [demo, long]
  seeds: [0, 1, 2]
  lrs: [1.0e-5, 3.0e-5, 1.0e-4]
  settings: {train.steps: 300, eval.every: 50}
  variants:
    published: {rl.latent_gradient: score, rl.updates_per_step: 8, rl.head_lr_factor: 1}
    pathwise: {rl.head_lr_factor: 1}
    pathwise, slower heads (default): {}

rewards:
  tasks: [long]
  seeds: [0, 1, 2]
  settings: {train.steps: 300, eval.every: 50, train.lr: 1.0e-4}
  variants:
    default: {}
    no coherence: {reward.coherence: 0}
    coherence alone: {reward.accuracy: 0}
    with true equations: {reward.functions: {name: "comparison.ideas:truth", weight: 0.5}}

longer:
  tasks: [demo]
  settings: {train.steps: 1500, eval.every: 100, train.lr: 1.0e-4}
  variants:
    default: {}
    with true equations: {reward.functions: {name: "comparison.ideas:truth", weight: 0.5}}

thoughts:
  tasks: [padded]
  seeds: [0, 1, 2]
  settings: {train.steps: 200, eval.every: 50, train.lr: 1.0e-4, reward.coherence: 0}
  variants:
    no penalty: {}
    penalty 0.02: {reward.thought_penalty: 0.02}
    penalty 0.02, slower: {reward.thought_penalty: 0.02, train.lr: 3.0e-5}
    penalty 0.02, slower, 400 steps:
      {reward.thought_penalty: 0.02, train.lr: 3.0e-5, train.steps: 400}

answers:
  tasks: [demo]
  seeds: [0, 1, 2]
  lrs: [5.0e-5, 1.0e-4, 2.0e-4]
  settings: {train.warmup_steps: 10, eval.every: 100}
  variants:
    GRPO: {train.steps: 300}
    likelihood, short: {rl.objective: likelihood, train.batch_size: 32, train.steps: 60}
    likelihood: {rl.objective: likelihood, train.batch_size: 64, train.steps: 200}
    likelihood, no anchor:
      {rl.objective: likelihood, train.batch_size: 64, train.steps: 200, rl.anchor_weight: 0}
