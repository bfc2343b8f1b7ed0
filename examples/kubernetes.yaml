# A Job that tunes, and a Deployment that serves. They share one image, one command line and one
# set of variables, so change each in one place. The image is the target `plugin` of the Dockerfile.
# Another Job fetches the checkpoint meanwhile, with no GPU. Only a gated model needs the Secret.
#
#   kubectl create secret generic moe-hub --from-literal=HF_TOKEN="$HF_TOKEN"
#   kubectl apply -f kubernetes.yaml -l step=tune
#   kubectl wait --for=condition=complete --timeout=6h job -l step=tune
#   kubectl logs job/moe-tune    # If it names a backend, copy those flags to BACKEND_FLAGS.
#   kubectl apply -f kubernetes.yaml -l step=serve
#
# To upgrade, change the image, delete the old Jobs, and take the last four steps again.
#
# For SGLang, build the image on SGLang's, and give this as `args`:
#
#   [sglang, serve, --model-path, &model Qwen/Qwen3-30B-A3B, --tp-size=2, --host=0.0.0.0, --port=8000]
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
      backoffLimit: 3  # A restarted `tune` keeps its finished races and compiled kernels.
      template:
        spec:
          restartPolicy: Never
          nodeSelector: &gpu {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          securityContext: &security {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: tune
              image: &image moe-server:1
              command:
                - sh
                - -c
                - moe-autotune tune -- "$@" && moe-autotune doctor --strict -- "$@" $BACKEND_FLAGS
                - sh
              args: &server
                - vllm
                - serve
                - &model Qwen/Qwen3-30B-A3B
                - --tensor-parallel-size=2
                - --max-num-batched-tokens=8192
              env: &variables
                - {name: MOE_AUTOTUNE, value: "1"}
                - {name: MOE_AUTOTUNE_CACHE, value: /var/lib/moe-autotune/cache.msgpack}
                # The flags that the last line of the Job's `tune` adds to `args`, if any.
                - {name: BACKEND_FLAGS, value: ""}
                - {name: HF_HOME, value: /var/lib/checkpoints}
                # FlashInfer's build can take an hour, so the servers share the Job's.
                - {name: FLASHINFER_WORKSPACE_BASE, value: /var/lib/moe-autotune/flashinfer}
                - {name: TRITON_CACHE_DIR, value: /var/cache/compiled/triton}
                - {name: VLLM_CACHE_ROOT, value: /var/cache/compiled/vllm}
                - {name: SGLANG_CACHE_DIR, value: /var/cache/compiled/sglang}
              envFrom: &token [{secretRef: {name: moe-hub, optional: true}}]
              resources: {limits: {nvidia.com/gpu: 1}, requests: {cpu: 8, memory: 64Gi}}
              volumeMounts: &mounts
                - {name: tuning, mountPath: /var/lib/moe-autotune}
                - &checkpoints_mount {name: checkpoints, mountPath: /var/lib/checkpoints}
                - {name: compiled, mountPath: /var/cache/compiled}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - &tuning {name: tuning, persistentVolumeClaim: {claimName: moe-tuning}}
            - &checkpoints {name: checkpoints, persistentVolumeClaim: {claimName: moe-checkpoints}}
            - {name: compiled, persistentVolumeClaim: {claimName: moe-compiled}}
            - &shm {name: shm, emptyDir: {medium: Memory}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: moe-server, labels: {step: serve}}
    spec:
      replicas: 2
      progressDeadlineSeconds: 4200  # It must outlast the startup probe, which allows an hour.
      selector: {matchLabels: &labels {app: moe-server}}
      template:
        metadata: {labels: *labels}
        spec:
          nodeSelector: *gpu
          securityContext: *security
          containers:
            - name: server
              image: *image
              command: [sh, -c, 'exec "$@" $BACKEND_FLAGS', sh]
              args: *server
              env: *variables
              envFrom: *token
              ports: [{name: http, containerPort: 8000}]
              resources: {limits: {nvidia.com/gpu: 2}}
              volumeMounts: *mounts
              startupProbe: {httpGet: &health {path: /health, port: http}, failureThreshold: 360}
              readinessProbe: {httpGet: *health}
          # Each server compiles on its node's disk, as Triton's cache must not be shared.
          volumes: [*tuning, *checkpoints, {name: compiled, emptyDir: {}}, *shm]

  - apiVersion: v1
    kind: Service
    metadata: {name: moe-server, labels: {step: serve}}
    spec:
      selector: *labels
      ports: [{port: 8000, targetPort: http}]

  - apiVersion: batch/v1
    kind: Job
    metadata: {name: moe-download, labels: {step: tune}}
    spec:
      template:
        spec:
          restartPolicy: Never
          securityContext: *security
          containers:
            - name: download
              image: *image
              command: [hf, download, *model]
              env: *variables
              envFrom: *token
              volumeMounts: [*checkpoints_mount]
          volumes: [*checkpoints]

  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: moe-checkpoints, labels: {step: tune}}
    spec:
      accessModes: [ReadWriteMany]
      resources: {requests: {storage: 100Gi}}  # This model has 61 GB, and DeepSeek-V3 has 690 GB.

  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: moe-compiled, labels: {step: tune}}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 50Gi}}
