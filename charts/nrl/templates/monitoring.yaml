{{- $name := include "nrl.name" . }}
{{- $labels := merge (deepCopy .Values.monitoring.labels) (include "nrl.labels" . | fromYaml) }}
{{- if .Values.monitoring.monitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "nrl.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Its label `namespace` is a run's, and not its own.
    - {port: http, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-runs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ if .Values.watchNamespaces }}{matchNames: {{ toJson .Values.watchNamespaces }}}{{ else }}{any: true}{{ end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: nrl, nrl.dev/role: head}
  # The pod runs users' code.
  sampleLimit: 500
  podMetricsEndpoints:
    - port: reporter
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_nrl_dev_run], targetLabel: run}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  nrl.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
