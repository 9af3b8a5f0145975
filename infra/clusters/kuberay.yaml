# KubeRay on GKE: spot TPU v5p-16 slices and H100 nodes, each scaled from zero. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stepstone
  labels:
    app.kubernetes.io/name: kuberay  # GKE's TPU webhook looks for this.
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image stepstone:latest  # Yours, with stepstone[wandb] and jax[tpu] or jax[cuda12] installed.
            resources:
              limits: {cpu: "3", memory: 12Gi}
  workerGroupSpecs:
    - groupName: v5p-16
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      numOfHosts: 2
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          nodeSelector:
            cloud.google.com/gke-spot: "true"
            cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice
            cloud.google.com/gke-tpu-topology: 2x2x2
          containers:
            - name: ray-worker
              image: *image
              env: &spot
                - {name: RAY_NODE_MARKET_TYPE, value: spot}
                - {name: RAY_NODE_REGION, value: us-east5}
              resources:
                limits: {cpu: "190", memory: 400Gi, google.com/tpu: "4"}
    - groupName: h100
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      labels:
        ray.io/accelerator-type: H100
      template:
        spec:
          restartPolicy: Never
          nodeSelector:
            cloud.google.com/gke-spot: "true"
            cloud.google.com/gke-accelerator: nvidia-h100-80gb
          containers:
            - name: ray-worker
              image: *image
              env: *spot
              resources:
                limits: {cpu: "190", memory: 1600Gi, nvidia.com/gpu: "8"}
