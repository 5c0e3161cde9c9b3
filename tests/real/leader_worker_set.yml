# The fields of LeaderWorkerSet's v1 API that we write, restated from its Go types (v0.9.0).
# Its pod templates are admitted separately. LWS_CRD names a copy of the real definition instead.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: leaderworkersets.leaderworkerset.x-k8s.io}
spec:
  group: leaderworkerset.x-k8s.io
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [leaderWorkerTemplate]
              properties:
                replicas: {type: integer}
                rolloutStrategy:
                  type: object
                  properties:
                    type: {type: string, enum: [RollingUpdate]}
                    rollingUpdateConfiguration:
                      type: object
                      properties:
                        maxSurge: {x-kubernetes-int-or-string: true}
                        maxUnavailable: {x-kubernetes-int-or-string: true}
                leaderWorkerTemplate:
                  type: object
                  required: [workerTemplate]
                  properties:
                    size: {type: integer}
                    restartPolicy: {type: string, enum: [RecreateGroupOnPodRestart, None]}
                    leaderTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
