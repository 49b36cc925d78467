# Your own images, on one machine. A copy of this file works as --config.
preset: small
size: 32

backbone: ddpmpp
width: 32
multipliers: [1, 2, 2]
blocks: 1
attention: []

batch: 32
checkpoint_every: 500
log_every: 50
eval_samples: 1000
dfid_times: [0.3, 3]

pretrain:
  max_steps: 3000
  eval_every: 3000
  learning_rate: 1e-3
  warmup: 100
  time_mean: -0.8
  time_deviation: 1.6
stage1: &consistency
  max_steps: 3000
  eval_every: 500
  learning_rate: 3e-4
  gap_period: 250
  gap_min: 0.002
stage2:
  <<: *consistency
  max_steps: 1500
  eval_every: 250
  learning_rate: 5e-5
  w_b: 0.5  # too small a weight explodes, while a large one costs next to nothing
