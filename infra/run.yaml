# What `ray job submit -- python jobs/stage2.py` trains on the cluster: TCM_CONFIG names this file.
# Replace my-bucket here and in iam/. docs/clusters.md has the steps that come before stage 2.
preset: cifar10
data: s3://my-bucket/data/cifar10
run: s3://my-bucket/runs/cifar10
workers: 8
min_workers: 4  # carries on while a node is away, with the same global batch
