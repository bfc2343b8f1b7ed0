# A Job that tunes, and a Deployment that serves. They share one image, one command line and one
# set of variables, so change each in one place. The image is the target `plugin` of the Dockerfile.
#
#   kubectl apply -f kubernetes.yaml -l step=tune
#   kubectl wait --for=condition=complete --timeout=3h job/moe-tune
#   kubectl apply -f kubernetes.yaml -l step=serve
#
# To upgrade, change the image, delete the old Job, and take the same three steps.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: moe-tuning, labels: {step: tune}}
    spec:
      accessModes: [ReadWriteMany]
      resources: {requests: {storage: 20Gi}}

  - apiVersion: batch/v1
    kind: Job
    metadata: {name: moe-tune, labels: {step: tune}}
    spec:
      backoffLimit: 3  # A restarted `tune` keeps the races that it has finished.
      template:
        spec:
          restartPolicy: Never
          nodeSelector: &gpu {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          securityContext: &security {fsGroup: 1000}
          containers:
            - name: tune
              image: &image moe-server:1
              command:
                - sh
                - -c
                - moe-autotune tune -- "$@" && moe-autotune doctor --strict -- "$@"
                - sh
              args: &server
                - vllm
                - serve
                - Qwen/Qwen3-30B-A3B
                - --tensor-parallel-size=2
                - --max-num-batched-tokens=8192
              env: &variables
                - {name: MOE_AUTOTUNE, value: "1"}
                - {name: MOE_AUTOTUNE_CACHE, value: /var/lib/moe-autotune/cache.msgpack}
                - {name: MOE_AUTOTUNE_BACKEND, value: best}
              resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: 8}}
              volumeMounts: &mounts
                - {name: tuning, mountPath: /var/lib/moe-autotune}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: tuning, persistentVolumeClaim: {claimName: moe-tuning}}
            - {name: shm, emptyDir: {medium: Memory}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: moe-server, labels: {step: serve}}
    spec:
      replicas: 2
      selector: {matchLabels: &labels {app: moe-server}}
      template:
        metadata: {labels: *labels}
        spec:
          nodeSelector: *gpu
          securityContext: *security
          containers:
            - name: server
              image: *image
              command: [env]
              args: *server
              env: *variables
              ports: [{name: http, containerPort: 8000}]
              resources: {limits: {nvidia.com/gpu: 2}}
              volumeMounts: *mounts
              startupProbe: {httpGet: &health {path: /health, port: http}, failureThreshold: 180}
              readinessProbe: {httpGet: *health}
          volumes: *volumes

  - apiVersion: v1
    kind: Service
    metadata: {name: moe-server, labels: {step: serve}}
    spec:
      selector: *labels
      ports: [{port: 8000, targetPort: http}]
