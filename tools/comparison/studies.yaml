# Each study changes the demo's recipes. Keys under `idea.` are those of ideas.py.
screen:
  tasks: [demo, long]
  split: val
  settings: {train.steps: 200, train.lr: 1.0e-4, eval.every: 50}
  variants:
    published: {rl.latent_gradient: score, rl.updates_per_step: 8, train.lr: 1.0e-6}
    score: {rl.latent_gradient: score}
    none: {rl.latent_gradient: none}
    mixed: {rl.latent_gradient: mixed}
    pathwise: {}
    pathwise, half the noise: {idea.latent_temperature: 0.5}
    pathwise, twice the noise: {idea.latent_temperature: 2}
    pathwise, antithetic: {idea.antithetic: true}
    pathwise, heads 10 times faster: {idea.head_lr_factor: 10}
