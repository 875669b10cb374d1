# Whoever may create pods in a namespace may launch runs there, and whoever may see them may see runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels: {{- include "nrl.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [nrl.dev], resources: [rlruns], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
  - {apiGroups: [nrl.dev], resources: [rlruns/scale], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels: {{- include "nrl.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [nrl.dev], resources: [rlruns], verbs: [get, list, watch]}
