apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hostel.metadata" (list $ "hostel-operator") | nindent 2 }}
{{- range $kind, $namespaced := dict "ClusterRole" false "Role" true }}
{{- $metadata := include "hostel.metadata" (list $ "hostel-operator") | fromYaml }}
{{- $metadata = ternary $metadata (omit $metadata "namespace") $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- include "hostel.rules" (list $ $namespaced) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: hostel-operator}
subjects:
  - {kind: ServiceAccount, name: hostel-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- if include "hostel.runs" (list $ (list "machines")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostel-for-cluster-api
  labels: {{- include "hostel.labels" . | nindent 4 }}
    cluster.x-k8s.io/aggregate-to-manager: "true"
rules: {{- (.Files.Get "files/rules.yaml" | fromYaml).clusterApi | toYaml | nindent 2 }}
{{- end }}
