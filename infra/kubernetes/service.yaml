# Needs what job.yaml needs, and the clients' bearer token:
#   kubectl create secret generic tcm --from-literal=token="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tcm
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: tcm
        import_path: tcm_ray.cluster.serving:application
        args:
          model: s3://my-bucket/runs/cifar10/stage2/generator
          max_replicas: 4
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: tcm
          containers:
            - name: head
              image: tcm-ray:0.1.0
              env: &environment
                - {name: TCM_NODE_GROUPS, value: "4,1,4"}  # the CPUs, GPUs and maxReplicas of the group below
                - name: TCM_TOKEN
                  valueFrom: {secretKeyRef: {name: tcm, key: token}}
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: tcm
            containers:
              - name: worker
                image: tcm-ray:0.1.0
                env: *environment
                resources:
                  limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
