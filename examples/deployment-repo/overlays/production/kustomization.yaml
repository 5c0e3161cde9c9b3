# What this cluster needs, on top of the generated folder. Regenerating chat/ leaves it alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: inference
resources:
  - ../../chat
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: add, path: /spec/storageClassName, value: shared}
  # RDMA, under the name that the cluster's device plug-in gives it.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: chat}
      spec:
        template:
          spec:
            containers:
              - name: vllm
                resources:
                  limits: {rdma/ib: 1}
                securityContext:
                  capabilities: {add: [IPC_LOCK]}
