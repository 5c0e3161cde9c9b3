# vllm-tune: format 1, file kubernetes.yml, set ad2a8752, checksum c1e7f7bd
# Recipe: qwen3-8b-h100 (09fb3b12), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-8b-h100 --feature tool_calling --gpu l40s --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 32 --set served-model-name=chat --set 'api-key=$VLLM_API_KEY' --emit kubernetes --name chat --replicas 2

apiVersion: v1
kind: ConfigMap
metadata:
  name: chat
  labels:
    app.kubernetes.io/name: chat
data:
  config.yml: |
    model: Qwen/Qwen3-8B
    tensor-parallel-size: 1
    reasoning-parser: qwen3
    enable-auto-tool-choice: true
    tool-call-parser: hermes
    # user: --set
    served-model-name: chat
    # policy: predicted 528 → 562 tokens/s
    max-num-batched-tokens: 128
    # api-key is left out; vLLM reads $VLLM_API_KEY instead
  env.sh: |
    # shellcheck shell=sh
    # a secret is never written to a file; supply it at launch
    [ -n "${VLLM_API_KEY-}" ] || { echo 'Set and export VLLM_API_KEY first.' >&2; return 1; }
    export VLLM_API_KEY
  serve.sh: |
    set -e
    here=$(CDPATH="" cd -- "$(dirname -- "$0")" && pwd)
    # shellcheck source=/dev/null
    . "$here"/env.sh
    exec vllm serve --config "$here"/config.yml "$@"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
  labels:
    app.kubernetes.io/name: chat
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 1860
  selector:
    matchLabels:
      app.kubernetes.io/name: chat
  template:
    metadata:
      labels:
        app.kubernetes.io/name: chat
      annotations:
        vllm-tune/config-hash: fa86c552
        prometheus.io/scrape: 'true'
        prometheus.io/port: '8000'
        prometheus.io/path: /metrics
        prometheus.io/scheme: http
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
      - name: vllm
        image: vllm/vllm-openai:v0.36.0
        command:
        - /bin/sh
        - /etc/vllm-tune/serve.sh
        - --host
        - 0.0.0.0
        - --shutdown-timeout
        - '120'
        env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: chat-secrets
              key: HF_TOKEN
              optional: true
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              name: chat-secrets
              key: VLLM_API_KEY
              optional: false
        resources:
          requests:
            cpu: 3
            memory: 14Gi
            nvidia.com/gpu: 1
          limits:
            nvidia.com/gpu: 1
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - '5'
        ports:
        - name: http
          containerPort: 8000
        startupProbe:
          httpGet:
            path: /health
            port: 8000
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 126
        readinessProbe:
          httpGet:
            path: /health
            port: 8000
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
        livenessProbe:
          httpGet:
            path: /health
            port: 8000
            scheme: HTTP
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        volumeMounts:
        - name: config
          mountPath: /etc/vllm-tune
          readOnly: true
        - name: shm
          mountPath: /dev/shm
        - name: cache
          mountPath: /root/.cache
        securityContext:
          allowPrivilegeEscalation: false
      volumes:
      - name: config
        configMap:
          name: chat
          items:
          - key: config.yml
            path: config.yml
          - key: env.sh
            path: env.sh
          - key: serve.sh
            path: serve.sh
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: 2Gi
      - name: cache
        persistentVolumeClaim:
          claimName: chat-shared-cache
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: chat
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.product
                operator: In
                values:
                - NVIDIA-L40S
      terminationGracePeriodSeconds: 155
---
apiVersion: v1
kind: Service
metadata:
  name: chat
  labels:
    app.kubernetes.io/name: chat
spec:
  selector:
    app.kubernetes.io/name: chat
  ports:
  - name: http
    port: 8000
    targetPort: 8000
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: chat
  labels:
    app.kubernetes.io/name: chat
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: chat
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: chat-shared-cache
  labels:
    app.kubernetes.io/name: chat-shared-cache
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: 50Gi
