# Needs KubeRay 1.6, the image of infra/Dockerfile in your registry, and a service account `tcm` with iam/storage.json.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tcm-stage2
spec:
  entrypoint: python jobs/stage2.py
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new attempt resumes from the run folder
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: tcm  # KubeRay's autoscaler also needs it to manage this cluster's pods
          containers:
            - name: head
              image: tcm-ray:0.1.0
              env:
                - {name: TCM_NODE_GROUPS, value: "32,4,8"}  # the CPUs, GPUs and maxReplicas of the group below
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: tcm
            containers:
              - name: worker
                image: tcm-ray:0.1.0
                resources:
                  limits: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 4}
