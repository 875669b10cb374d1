{{- $name := include "nrl.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
---
# It cannot read Secrets or change a run's spec. It creates preflight pods, and deletes those and pods on dead nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
rules:
  - {apiGroups: [nrl.dev], resources: [rlruns], verbs: [get, list, watch, delete]} # After their TTL.
  - {apiGroups: [nrl.dev], resources: [rlruns/status, rlruns/finalizers], verbs: [update]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
{{- range .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $name }}
  {{- if . }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "nrl.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
{{ include "nrl.subject" $ }}
{{- end }}
---
# The key from which the runs' tokens are derived.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-key
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-key], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-key
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-key}
{{ include "nrl.subject" . }}
