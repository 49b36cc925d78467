# The paper's ImageNet-64 run with EDM2-S. A copy of this file works as --config.
preset: imagenet64-s
size: 64
exact: true
train_earlier: false

backbone: edm2
width: 192
multipliers: [1, 2, 3, 4]
blocks: 3
attention: [16, 8]
sigma_data: 0.5

features: inception
eval_samples: 50000
dfid_times: [0.2, 1, 5]

batch: 2048
beta2: 0.99
average: power
average_rates: [16.97]
time_mean: -0.8
time_deviation: 1.6
mid_ratio: 1.526

pretrain:
  max_steps: 500000
  eval_every: 50000
  learning_rate: 1e-2
  decay_from: 35000
  warmup: 5000
stage1: &consistency
  max_steps: 150000
  learning_rate: 1e-3
  decay_from: 2000
  dropout: 0.4
  dropout_up_to: 16
  gap_base: 4
  gap_period: 10000
  gap_min: 0.0039
  huber_c: 0.06
  weighting: c_out
stage2:
  <<: *consistency
  max_steps: 120000
  batch: 1024
  learning_rate: 5e-4
  decay_from: 8000
  t_prime: 1
  rho: 0.25
  w_b: 0.1
