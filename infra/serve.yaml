# `serve deploy infra/serve.yaml`, on a cluster that was started with TCM_TOKEN in its environment.
# Without the token, only requests to the loopback address are served.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: tcm
    import_path: tcm_ray.cluster.serving:application
    args:
      model: s3://my-bucket/runs/cifar10/stage2/generator
      min_replicas: 1
      max_replicas: 4
    # To move to a model in another folder without restarting replicas, add this and deploy again:
    # deployments:
    #   - {name: generator, user_config: {model: "s3://my-bucket/runs/better/stage2/generator"}}
