{{- define "hostel.labels" -}}
app.kubernetes.io/name: hostel
hostel.dev/managed-by: install
{{- end }}

{{- define "hostel.selector" -}}
app.kubernetes.io/name: hostel
app.kubernetes.io/component: operator
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes (list $ NAME). */}}
{{- define "hostel.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels: {{- include "hostel.labels" . | nindent 2 }}
{{- end }}

{{/* Not empty if the operator runs any of some controllers. Takes (list $ CONTROLLERS). */}}
{{- define "hostel.runs" -}}
{{- $chosen := (index . 0).Values.controllers }}
{{- range index . 1 }}{{ if or (empty $chosen) (has . $chosen) }}yes{{ end }}{{ end }}
{{- end }}

{{/* The operator's rules in its namespace, or in the whole cluster. Takes (list $ NAMESPACED). */}}
{{- define "hostel.rules" -}}
{{- $root := index . 0 }}
{{- $namespaced := index . 1 }}
{{- $rules := list }}
{{- range ($root.Files.Get "files/rules.yaml" | fromYaml).operator }}
{{- if and (eq (default false .namespaced) $namespaced) (or (empty .controllers) (include "hostel.runs" (list $root .controllers))) }}
{{- $rules = concat $rules .rules }}
{{- end }}
{{- end }}
{{- toYaml $rules }}
{{- end }}
