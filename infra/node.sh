# The environment of Ray, and so of every job, on the nodes of cluster.yaml.
export PATH="$HOME/venv/bin:$PATH"
export TCM_CONFIG="$HOME/tcm-ray/infra/run.yaml"
export RAY_AUTH_MODE=token
export RAY_JOB_STOP_WAIT_TIME_S=120  # time for `ray job stop` to save a checkpoint
export AWS_DEFAULT_REGION=us-west-2
export PYTHONPYCACHEPREFIX="$HOME/.cache/python"  # the autoscaler hashes the mounted files
