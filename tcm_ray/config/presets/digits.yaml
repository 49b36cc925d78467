# The demo: scikit-learn's 8×8 digits and a small MLP. A copy of this file works as --config.
preset: digits
data: digits

backbone: mlp
width: 256
blocks: 4
multipliers: [1]
attention: []
sigma_data: 0.5  # the settings below were tuned with it; `null` measures the data's own

batch: 256
checkpoint_every: 1000
eval_samples: 5000
dfid_times: [0.3, 1, 3]

pretrain:
  max_steps: 4000
  eval_every: 4000
  learning_rate: 2e-3
  warmup: 100
  time_mean: -0.8
  time_deviation: 1.4
stage1:
  max_steps: 3000
  eval_every: 500
  learning_rate: 5e-4
  gap_period: 300
stage2:
  max_steps: 2000
  eval_every: 200
  learning_rate: 3e-4
  gap_period: 300
  # At the paper's t′ = 1 the teacher's own error is nearly all of the score, and stage 2 has nothing to gain.
  t_prime: 0.3
  w_b: 0.3
  time_distribution: normal
  mid_ratio: 3
sweep:
  grace: 0.1
