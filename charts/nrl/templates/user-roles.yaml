# For RoleBindings. Whoever may create an RLRun can start any pod that its namespace admits.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-editor
  labels: {{- include "nrl.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- end }}
rules:
  - {apiGroups: [nrl.dev], resources: [rlruns], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
  - {apiGroups: [nrl.dev], resources: [rlruns/scale], verbs: [get, update, patch]}
  # The plugin reaches a run's files and processes through pods.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # For report and doctor.
  - {apiGroups: [""], resources: [events, namespaces, persistentvolumeclaims, resourcequotas], verbs: [get, list]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-viewer
  labels: {{- include "nrl.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - {apiGroups: [nrl.dev], resources: [rlruns], verbs: [get, list, watch]}
