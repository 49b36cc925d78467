data: images.npz
size: 8
width: 8
blocks: 1
eval_samples: 4
dfid_times: []
pretrain: {max_steps: 4, batch: 8, warmup: 0, dropout: 0.1}
stage1: {max_steps: 4, batch: 8, gap_min: 0.05, distill: true}
stage2: {max_steps: 4, batch: 8, gap_min: 0.05}
