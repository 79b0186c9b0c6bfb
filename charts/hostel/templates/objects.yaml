{{- /* Works out the variables of files/objects.yaml from the values. */}}
{{- $objects := .Files.Get "files/objects.yaml" | fromYaml }}
{{- $values := .Values }}
{{- $namespace := .Release.Namespace }}
{{- $image := required "image is missing: hostel has no published image, so build one from its Containerfile, push it, and name it" $values.image }}
{{- $shards := toStrings $values.shards }}
{{- range $shards }}
{{- if not (regexMatch "^[a-z0-9]([-a-z0-9]{0,45}[a-z0-9])?$" .) }}
{{- fail (printf "shards: %q is not a name of at most 47 lower-case letters, digits and inner dashes" .) }}
{{- end }}
{{- end }}
{{- if ne (len (uniq $shards)) (len $shards) }}
{{- fail "shards names one shard twice" }}
{{- end }}

{{- $runsIgnition := include "hostel.runs" (list $ (list "ignition")) }}
{{- $type := $values.ignitionServiceType | default (ternary "LoadBalancer" "NodePort" (empty $values.nodeAddress)) }}
{{- if and $runsIgnition (not (or $values.ignitionAddress (eq $type "LoadBalancer") (and (eq $type "NodePort") $values.nodeAddress))) }}
{{- fail "without a load balancer, machines need to be told where the Ignition server is; set ignitionAddress" }}
{{- end }}
{{- $annotations := dict }}
{{- range $key, $value := $values.ignitionServiceAnnotations }}
{{- $_ := set $annotations $key (toString $value) }}
{{- end }}

{{- $oidc := $values.oidcStorageProviderS3 }}
{{- if or $oidc.bucketName $oidc.region }}
{{- $_ := required "oidcStorageProviderS3.bucketName is missing" $oidc.bucketName }}
{{- $_ := required "oidcStorageProviderS3.region is missing" $oidc.region }}
{{- end }}

{{- include "hostel.objects" (list $objects.installation (dict
  "namespace" $namespace
  "clusterRules" (include "hostel.rules" (list $ false) | fromJsonArray)
  "namespaceRules" (include "hostel.rules" (list $ true) | fromJsonArray)
  "runsMachines" (include "hostel.runs" (list $ (list "machines")))
  "clusterApiRules" (.Files.Get "files/rules.yaml" | fromYaml).clusterApi
  "hasBucket" $oidc.bucketName
  "bucket" (toString $oidc.bucketName)
  "region" (toString $oidc.region)
  "serviceMonitor" $values.serviceMonitor
  "alerts" $values.alerts
  "alertRules" (.Files.Get "files/alerts.yaml" | fromYaml)
  "dashboard" $values.dashboard
  "dashboardText" (.Files.Get "files/dashboard.json")
  "runsIgnition" $runsIgnition
  "ignitionType" $type
  "ignitionAnnotations" $annotations
)) }}

{{- $guarded := include "hostel.runs" (list $ (list "control-plane" "nodepool" "ignition" "machines")) }}
{{- range $name, $policy := .Files.Get "files/policies.yaml" | fromYaml }}
{{- include "hostel.objects" (list $objects.policy (dict "guarded" $guarded "name" $name "policy" $policy)) }}
{{- end }}

{{- $defaults := dict "HOSTEL_CACHE" "/var/cache/hostel" "HOSTEL_LOG_FORMAT" "json" }}
{{- $credentials := dict }}
{{- if $oidc.secret }}
{{- $_ := set $defaults "AWS_SHARED_CREDENTIALS_FILE" "/etc/aws/credentials" }}
{{- $item := dict "key" (toString $oidc.secretKey) "path" "credentials" }}
{{- $credentials = dict "sources" (list (dict "secret" (dict "name" (toString $oidc.secret) "items" (list $item)))) }}
{{- end }}
{{- $env := list }}
{{- range $name, $value := mergeOverwrite $defaults $values.env }}
{{- $env = append $env (dict "name" $name "value" (toString $value)) }}
{{- end }}
{{- $flags := dict
  "certificate-lifetime" $values.certificateLifetime
  "controllers" (join "," $values.controllers)
  "dns-image" $values.dnsImage
  "ignition-address" $values.ignitionAddress
  "image" $image
  "image-mirror" $values.imageMirror
  "machine-controllers" $values.machineControllers
  "node-address" $values.nodeAddress
}}

{{- range $shard := prepend $shards "" }}
{{- $name := include "hostel.operator" $shard }}
{{- $podLabels := dict "app.kubernetes.io/name" "hostel" "app.kubernetes.io/component" "operator" }}
{{- $metricsLabels := dict "app.kubernetes.io/component" "metrics" }}
{{- $own := ternary "" (printf "hostel.dev/shard notin (%s)" (join "," $shards)) (empty $shards) }}
{{- if $shard }}
{{- $own = printf "hostel.dev/shard=%s" $shard }}
{{- $_ := set $podLabels "app.kubernetes.io/component" "shard" }}
{{- $_ := set $podLabels "hostel.dev/shard" $shard }}
{{- $_ := set $metricsLabels "hostel.dev/shard" $shard }}
{{- end }}
{{- $_ := set $flags "cluster-selector" (list $values.clusterSelector $own | compact | join ",") }}
{{- $args := list "operator" (print "--installed-in=" $namespace) (print "--lease=" $namespace "/" $name) "--metrics-address=0.0.0.0:9000" }}
{{- range $flag, $value := $flags }}
{{- if $value }}
{{- $args = append $args (printf "--%s=%v" $flag $value) }}
{{- end }}
{{- end }}
{{- if $shard }}
{{- $args = append $args "--no-ignition-server" }}
{{- end }}
{{- include "hostel.objects" (list $objects.operator (dict
  "name" $name
  "namespace" $namespace
  "podLabels" $podLabels
  "metricsLabels" $metricsLabels
  "replicas" (int $values.replicas)
  "image" $image
  "imagePullPolicy" $values.imagePullPolicy
  "args" $args
  "env" $env
  "credentials" $credentials
)) }}
{{- end }}
