# tcm study --config studies/fashion-mnist.yaml --at-once 2
preset: digits
data: fashion-mnist
run: runs/fashion-mnist
size: 14
conditional: false
sigma_data: 0.5
ray: false
eval_samples: 4000
checkpoint_every: 2000
pretrain: {max_steps: 12000, eval_every: 12000}
stage1: {max_steps: 12000, eval_every: 2000, gap_period: 800}
stage2: {max_steps: 5000, eval_every: 1000, learning_rate: 1e-4, t_prime: 1, time_distribution: student, mid_ratio: 1}
