{{/* Renders a list of files/objects.yaml. Takes (list ENTRIES VARIABLES). */}}
{{- define "hostel.objects" }}
{{- $variables := index . 1 }}
{{- range index . 0 }}
{{- if or (not .when) (get $variables (default "" .when)) }}
{{- $json := toJson .object }}
{{- range $name, $value := $variables }}
{{- /* With its dollar signs escaped, a user's text is never taken for a variable. */}}
{{- $json = replace (printf "\"$%s\"" $name) (toJson $value | replace "$" "\\u0024") $json }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/name" "hostel" "hostel.dev/managed-by" "install" }}
---
{{ merge (fromJson $json) (dict "metadata" (dict "labels" $labels)) | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The name of an operator's objects. Takes the name of a shard, or "" for the first operator. */}}
{{- define "hostel.operator" -}}
hostel-operator{{ if . }}-{{ . }}{{ end }}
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
{{- toJson $rules }}
{{- end }}
