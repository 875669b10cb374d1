{{- $name := include "nrl.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
---
# It has no right to read Secrets, but a pod that it creates could mount any Secret of its namespace: see watchNamespaces.
# Its pods are preflights, services and sandboxes. It also deletes runs' pods on nodes that are dead or about to go.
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
  - {apiGroups: [""], resources: [secrets, services], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
  - {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [create]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  {{- if .Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-profiles
  labels: {{- include "nrl.labels" . | nindent 4 }}
rules:
  - {apiGroups: [nrl.dev], resources: [rlprofiles], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-profiles
  labels: {{- include "nrl.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-profiles}
{{ include "nrl.subject" . }}
  {{- range .Values.rbac.profileReaders }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ . | quote }}}
  {{- end }}
---
# Nodes show spot notices, and the UID of kube-system identifies the cluster in run directories.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-cluster
  labels: {{- include "nrl.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-cluster
  labels: {{- include "nrl.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-cluster}
{{ include "nrl.subject" . }}
---
# The key from which the runs' tokens are derived, and the Lease.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-key
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-key], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-key
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "nrl.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-key}
{{ include "nrl.subject" . }}
