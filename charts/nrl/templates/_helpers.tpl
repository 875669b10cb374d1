{{- define "nrl.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-operator
{{- end }}

{{- define "nrl.selector" -}}
app.kubernetes.io/name: nrl
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nrl.labels" -}}
{{ include "nrl.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The operator's Site, as YAML. */}}
{{- define "nrl.site" -}}
{{- $images := .Values.images }}
{{- $tag := $images.tag | default .Chart.AppVersion -}}
operatorImage: {{ $images.operator | default (printf "%s/nrl-operator:%s" $images.registry $tag) | quote }}
cudaImage: {{ $images.trainerCuda | default (printf "%s/nrl-trainer:%s-cuda" $images.registry $tag) | quote }}
cpuImage: {{ $images.trainerCpu | default (printf "%s/nrl-trainer:%s-cpu" $images.registry $tag) | quote }}
imagePullSecrets: {{ toJson $images.pullSecrets }}
podTemplate: {{ toJson .Values.runs.podTemplate }}
quickStart: {{ .Values.runs.quickStart }}
networkPolicy: {{ .Values.networkPolicy.enabled }}
peers:
  operator:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}}
    podSelector:
      matchLabels: {{- include "nrl.selector" . | nindent 8 }}
  prometheus: {{ toJson .Values.networkPolicy.prometheus }}
logFormat: {{ .Values.logFormat }}
{{- end }}

{{- define "nrl.subject" -}}
subjects:
  - {kind: ServiceAccount, name: {{ include "nrl.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
