images:
  # The registry to which you have pushed the images that are built from images/.
  registry: localhost
  # The images' tag. Empty means the chart's appVersion. The trainer's tags get the suffixes -cuda and -cpu.
  tag: ""
  # Complete image references, which override registry and tag.
  operator: ""
  trainerCuda: ""
  trainerCpu: ""
  # The names of image pull Secrets. They must exist in the operator's namespace and in every namespace with runs.
  pullSecrets: []

crds:
  # Whether to install the CRDs and the admission policy that checks RLRuns. Otherwise apply the files in crds/.
  # `helm uninstall` leaves them, and with them all RLRuns and RLProfiles.
  install: true

# The namespaces with runs. The operator gets its rights only in those, and may otherwise only read RLProfiles and nodes.
# Empty means all namespaces, including kube-system. Avoid that: the operator may create pods, and a pod can mount any
# Secret of its namespace.
watchNamespaces: []

runs:
  # A pod template for every run's Ray pods, preflight pod and reader pods. The run's profile and its own settings
  # override it. The Ray container is named `ray`. The part that applies to reader pods appears in each run's status.
  podTemplate: {}
  # Shortens KubeRay's init container with a Bash function in each worker's environment. It needs Kubernetes 1.32,
  # and is skipped on older versions. Turn it off if a policy refuses the variable BASH_FUNC_ray%%.
  quickStart: true

rbac:
  # Gives the rights of nrl-editor to the roles admin and edit, and those of nrl-viewer to view.
  aggregate: false
  # The groups that may read RLProfiles, as launch and doctor do. Each run's status shows its profile anyway.
  profileReaders: [system:authenticated]

networkPolicy:
  # Gives each run a NetworkPolicy that lets in only its own pods, the operator and Prometheus.
  enabled: true
  # Who may reach a run's metrics, in the form of a NetworkPolicy's `from`.
  prometheus:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

monitoring:
  # Adds a PodMonitor for the operator and one for the runs. These and the alerts need the Prometheus Operator.
  monitors: false
  alerts: false
  # The labels by which your Prometheus selects the PodMonitors and the alerts.
  labels: {}
  # Adds the dashboard as a ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false

# The format of the operator's log, and of a run's log as the reporter container prints it: text or json.
logFormat: text

operator:
  # With several replicas, the one that holds a Lease acts and the others stand by. Runs continue while none acts.
  replicas: 1
  logLevel: INFO
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # The defaults keep the operator out of a service mesh, since it connects directly to the addresses of run pods.
  podLabels: {sidecar.istio.io/inject: "false", istio.io/dataplane-mode: none}
  podAnnotations: {linkerd.io/inject: disabled}
  nodeSelector: {}
  tolerations: []
