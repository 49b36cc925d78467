# `ray up infra/cluster.yaml`, from the checkout. docs/clusters.md has the whole path.
# Every key that matters is spelt out, since Ray's defaults open the dashboard and install a nightly build.
cluster_name: tcm
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone: gradients cross between nodes on every step
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config:
      InstanceType: m6i.xlarge
      # No ImageId: Ray takes its Deep Learning AMI. The pinned torch needs an NVIDIA driver for CUDA 13.
      IamInstanceProfile: {Name: tcm-head}  # iam/storage.json and iam/autoscaler.json
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      IamInstanceProfile: {Name: tcm-worker}  # iam/storage.json
      InstanceMarketOptions: {MarketType: spot}  # runs resume by themselves; remove this line for on-demand nodes
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}

file_mounts:
  ~/tcm-ray/tcm_ray: tcm_ray
  ~/tcm-ray/jobs: jobs
  ~/tcm-ray/infra: infra
  ~/tcm-ray/pyproject.toml: pyproject.toml
  ~/tcm-ray/README.md: README.md
rsync_exclude: ["**/__pycache__"]

initialization_commands: []
setup_commands:
  - python3 -m pip install --upgrade --target ~/uv uv==0.14.0
  - test -d ~/venv || ~/uv/bin/uv venv --python 3.14 ~/venv
  - ~/uv/bin/uv pip install --compile-bytecode --python ~/venv --constraint ~/tcm-ray/infra/constraints.txt --editable "$HOME/tcm-ray[wandb]"
  - grep -q infra/node.sh ~/.bashrc || echo '. ~/tcm-ray/infra/node.sh' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# A job has the directory and environment of `ray start`. `ray up` makes the token and sends it to every node.
head_start_ray_commands:
  - . ~/tcm-ray/infra/node.sh; ray stop
  - >-
    . ~/tcm-ray/infra/node.sh; cd ~/tcm-ray; ulimit -n 65536;
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - . ~/tcm-ray/infra/node.sh; ray stop
  - >-
    . ~/tcm-ray/infra/node.sh; cd ~/tcm-ray; ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
