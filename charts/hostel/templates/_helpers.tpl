{{- define "hostel.labels" -}}
app.kubernetes.io/name: hostel
hostel.dev/managed-by: install
{{- end }}

{{/* The labels of an operator's pods. Takes the name of a shard, or "" for the first operator. */}}
{{- define "hostel.selector" -}}
app.kubernetes.io/name: hostel
{{- if . }}
app.kubernetes.io/component: shard
hostel.dev/shard: {{ quote . }}
{{- else }}
app.kubernetes.io/component: operator
{{- end }}
{{- end }}

{{/* The name of an operator's objects. Takes the same. */}}
{{- define "hostel.operator" -}}
hostel-operator{{ if . }}-{{ . }}{{ end }}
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
{{- range $rule := $rules }}
{{- if has "hostel-operator" (default (list) $rule.resourceNames) }}
{{- range toStrings $root.Values.shards }}
{{- $_ := set $rule "resourceNames" (append $rule.resourceNames (include "hostel.operator" .)) }}
{{- end }}
{{- end }}
{{- end }}
{{- toYaml $rules }}
{{- end }}
