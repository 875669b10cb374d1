# Generated from crds/nrl_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlprofiles.nrl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: nrl.dev
  names:
    kind: RLProfile
    plural: rlprofiles
    singular: rlprofile
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Queue
      type: string
      jsonPath: .spec.queue
    - name: Pod-Security
      type: string
      jsonPath: .spec.podSecurity
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The settings of a site, which apply to all RLRuns that name it.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                maxLength: 53
          spec:
            type: object
            properties:
              nodeSelector:
                type: object
                maxLength: 32
                description: The labels that the node must have.
                additionalProperties:
                  type: string
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
              tolerations:
                type: array
                items:
                  type: object
                  properties:
                    key:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: The taint's key. Without one, `Exists` matches all taints.
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                      description: Says how the taint is matched. Defaults to `Equal`.
                    value:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      description: The taint's value, for `Equal`.
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The effect to tolerate. Defaults to all.
                    tolerationSeconds:
                      type: integer
                      description: The pod stays this long under a `NoExecute` taint.
                  x-kubernetes-validations:
                  - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == '''' : has(self.key)'
                    message: 'give a key, or operator: Exists; and with Exists, give no value'
                maxItems: 32
                description: The taints that the pods tolerate.
              podTemplate:
                type: object
                properties:
                  metadata:
                    type: object
                    description: Labels and annotations for the pods.
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    type: object
                    description: Any fields of a pod's spec.
                    x-kubernetes-preserve-unknown-fields: true
                description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
              image:
                type: string
                maxLength: 512
                pattern: ^\S+$
                description: The trainer's image. Defaults to the chart's.
              cpuImage:
                type: string
                maxLength: 512
                pattern: ^\S+$
                description: The trainer's image for runs without GPUs. Defaults to `image`.
              imagePullSecrets:
                type: array
                items:
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                maxItems: 16
                description: The names of pull Secrets that exist in each namespace with runs, in addition to the chart's.
              gpuPods:
                type: object
                properties:
                  nodeSelector:
                    type: object
                    maxLength: 32
                    description: The labels that the node must have.
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The taint's key. Without one, `Exists` matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Says how the taint is matched. Defaults to `Equal`.
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value, for `Equal`.
                        effect:
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The effect to tolerate. Defaults to all.
                        tolerationSeconds:
                          type: integer
                          description: The pod stays this long under a `NoExecute` taint.
                      x-kubernetes-validations:
                      - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                          : has(self.key)'
                        message: 'give a key, or operator: Exists; and with Exists, give no value'
                    maxItems: 32
                    description: The taints that the pods tolerate.
                  podTemplate:
                    type: object
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations for the pods.
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        type: object
                        description: Any fields of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                description: Additional placement for the pods with GPUs.
              gpuTypeLabel:
                type: string
                maxLength: 317
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                default: nvidia.com/gpu.product
                description: The node label whose value a run's `gpuType` gives.
              rdma:
                type: object
                properties:
                  resources:
                    type: object
                    maxProperties: 16
                    description: The number of each device that a pod with GPUs requests.
                    additionalProperties:
                      type: integer
                      maximum: 1024
                      minimum: 1
                  resourcesPerGpu:
                    type: object
                    maxProperties: 16
                    description: The number of each device that a pod requests for each of its GPUs.
                    additionalProperties:
                      type: integer
                      maximum: 1024
                      minimum: 1
                description: Gives InfiniBand, RoCE or EFA devices to the pods with GPUs.
              podSecurity:
                enum:
                - restricted
                - baseline
                - privileged
                type: string
                default: restricted
                description: The Pod Security level that a namespace must allow for this profile.
              env:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      maxLength: 253
                      pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                      description: The variable's name.
                    value:
                      type: string
                      maxLength: 32768
                      description: 'The variable''s value, as written: `$(NAME)` is not expanded.'
                    valueFrom:
                      type: object
                      properties:
                        secretKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a Secret.
                        configMapKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a ConfigMap.
                        fieldRef:
                          type: object
                          properties:
                            fieldPath:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: A field of the pod, such as `spec.nodeName`.
                          required:
                          - fieldPath
                          description: Reads a field of the pod.
                      x-kubernetes-validations:
                      - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given, given)'
                        message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                      description: Reads the value from elsewhere, in place of `value`.
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '!(has(self.value) && has(self.valueFrom))'
                    message: give value or valueFrom, not both
                  - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                    message: the operator sets this variable
                    fieldPath: .name
                maxItems: 64
                description: Environment variables for every run, such as NCCL's settings.
              modelCache:
                type: object
                properties:
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: The name of a claim that exists in each namespace with runs.
                  subPath:
                    type: string
                    maxLength: 512
                    pattern: ^\.?[^/.][^/]*(/\.?[^/.][^/]*)*/?$
                    description: The cache's folder in the claim.
                  readOnly:
                    type: boolean
                    default: false
                    description: If true, runs take models from the cache, and download those that it lacks to their own storage.
                required:
                - claimName
                description: The volume that keeps downloads from the hub. Defaults to the run's storage.
              requestDisk:
                type: boolean
                description: If true, the pods of a run with an object store request `ephemeral-storage` for their downloads.
                  By default they do, except in a queue of Kueue.
              mirrors:
                type: object
                properties:
                  huggingFace:
                    type: string
                    maxLength: 512
                    pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                    description: A mirror of the Hugging Face hub, for models and data sets.
                  python:
                    type: string
                    maxLength: 512
                    pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                    description: A package index, for `spec.code.packages`.
                description: The servers to download from in place of the public ones.
              caBundle:
                type: object
                properties:
                  configMap:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: The name of a ConfigMap that exists in each namespace with runs.
                  key:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    default: ca.crt
                    description: The ConfigMap's key that holds the certificates, in PEM.
                required:
                - configMap
                description: All certificates to trust, in place of the image's.
              user:
                type: object
                properties:
                  uid:
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    description: The user that the pods run as.
                  gid:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    description: The group that the pods run as.
                required:
                - uid
                - gid
                description: The user and the group that the pods run as. Both default to 1000.
              assignedUser:
                type: boolean
                default: false
                description: If true, pods name no user or group, so that the cluster assigns them, as OpenShift does.
              fsGroup:
                type: integer
                maximum: 2147483647
                minimum: 1
                description: The `fsGroup` of runs that name none.
              serviceAccountName:
                type: string
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                description: The pods' ServiceAccount, for access to cloud storage. They still get no token for Kubernetes.
              storage:
                type: object
                properties:
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A PersistentVolumeClaim for the run directory and the model cache, at `/workspace` in every
                      pod. It needs ReadWriteMany if the pods are on several nodes.
                  uri:
                    type: string
                    maxLength: 512
                    pattern: ^(s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?$
                    description: 'In place of a claim, names an object store: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or
                      `az://CONTAINER/PREFIX`. Each pod then fetches the model for itself.'
                  secretName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A Secret for `uri`, whose keys become variables, such as `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`,
                      `GOOGLE_CREDENTIALS` or `AZURE_STORAGE_CONNECTION_STRING`. Without it, the pods use their own cloud
                      identity.
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.uri)].exists_one(given, given)'
                  message: give exactly one of claimName, uri
                - rule: '!has(self.secretName) || has(self.uri)'
                  message: needs uri
                  fieldPath: .secretName
                description: The storage of runs that name none. A `uri` gets `/namespaces/NAMESPACE` added.
              queue:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: The queue of runs that name none.
              priority:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: The priority of runs that name none.
              scheduler:
                enum:
                - kueue
                - volcano
                - kai
                - yunikorn
                type: string
                description: The scheduler that the queues belong to. Without it, the labels of all four are set.
              topologyKey:
                type: string
                maxLength: 317
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                description: The node label for a run whose `cluster.topology` has no `key`.
              computeDomain:
                type: boolean
                description: The `cluster.computeDomain` of runs with GPUs that do not set it.
            x-kubernetes-validations:
            - rule: '!has(self.env) || self.env.all(v, !has(v.value) || !v.name.matches(''(?i)(?:token|secret|passw(?:or)?d|passphrase|[-_]pass|pwd|credentials?|auth|authorization|cookie|(?:[-_.]|api|access|secret|private)key)$''))'
              message: whoever sees a run sees its profile, so a secret needs valueFrom
              fieldPath: .env
            - rule: '!(has(self.user) && self.assignedUser)'
              message: user names the user too; keep one of them
              fieldPath: .assignedUser
            description: The settings that every run with this profile gets.
