images:
  # Where you pushed the images built from images/. None are published.
  registry: localhost
  # Empty means the chart's appVersion. The trainer's tags end in -cuda and -cpu.
  tag: ""
  # Whole references, which win over registry and tag.
  operator: ""
  trainerCuda: ""
  trainerCpu: ""
  # Names of pull Secrets. They must exist in the operator's namespace and in every namespace with runs.
  pullSecrets: []

crds:
  # `helm uninstall` leaves the CRD, and with it all RLRuns.
  install: true

# Empty means all namespaces. With a list, the operator gets rights in those alone.
watchNamespaces: []

runs:
  # A pod template for every pod of every run, under the run's own settings. The Ray container is named `ray`.
  podTemplate: {}

operator:
  logLevel: INFO
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
