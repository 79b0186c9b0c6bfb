{{- if include "hostel.runs" (list $ (list "control-plane" "nodepool" "ignition" "machines")) }}
{{- range $name, $spec := .Files.Get "files/policies.yaml" | fromYaml }}
{{- $metadata := omit (include "hostel.metadata" (list $ $name) | fromYaml) "namespace" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- toYaml $spec | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- if $spec.paramKind }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
{{- end }}
