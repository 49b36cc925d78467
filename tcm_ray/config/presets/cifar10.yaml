# The paper's CIFAR-10 run. A copy of this file works as --config.
preset: cifar10
data: cifar10
size: 32
conditional: false
train_earlier: false

backbone: ddpmpp
width: 128
multipliers: [2, 2, 2]
blocks: 4
attention: [16]
sigma_data: 0.5

features: inception
eval_samples: 50000
dfid_times: [0.2, 1, 5]

pretrain:
  max_steps: 400000
  eval_every: 50000
  batch: 512
  learning_rate: 1e-3
  warmup: 20000
  dropout: 0.13
  time_mean: -1.2
  time_deviation: 1.2
stage1: &consistency
  max_steps: 250000
  batch: 512
  optimizer: radam
  learning_rate: 1e-4
  dropout: 0.2
  average: exponential
  average_rates: [0.9999]
  time_mean: -1.1
  time_deviation: 2.0
  gap_base: 2
  gap_period: 25000
  gap_min: 0.001
  huber_c: 1e-8
  weighting: gap
stage2:
  <<: *consistency
  max_steps: 200000
  batch: 1024
  learning_rate: 5e-5
  t_prime: 1
  rho: 0.25
  w_b: 0.1
