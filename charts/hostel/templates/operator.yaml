{{- $image := required "image is missing: hostel has no published image, so build one from its Containerfile, push it, and name it" .Values.image }}
{{- $oidc := .Values.oidcStorageProviderS3 }}
{{- $env := dict "HOSTEL_CACHE" "/var/cache/hostel" "HOSTEL_LOG_FORMAT" "json" }}
{{- if $oidc.secret }}
{{- $_ := set $env "AWS_SHARED_CREDENTIALS_FILE" "/etc/aws/credentials" }}
{{- end }}
{{- $flags := dict
  "certificate-lifetime" .Values.certificateLifetime
  "controllers" (join "," .Values.controllers)
  "dns-image" .Values.dnsImage
  "ignition-address" .Values.ignitionAddress
  "image" $image
  "image-mirror" .Values.imageMirror
  "machine-controllers" .Values.machineControllers
  "node-address" .Values.nodeAddress
}}
{{- $shards := toStrings .Values.shards }}
{{- range $shards }}
{{- if not (regexMatch "^[a-z0-9]([-a-z0-9]{0,45}[a-z0-9])?$" .) }}
{{- fail (printf "shards: %q is not a name of at most 47 lower-case letters, digits and inner dashes" .) }}
{{- end }}
{{- end }}
{{- if ne (len (uniq $shards)) (len $shards) }}
{{- fail "shards names one shard twice" }}
{{- end }}
{{- range $shard := prepend $shards "" }}
{{- $name := include "hostel.operator" $shard }}
{{- $own := "" }}
{{- if $shard }}
{{- $own = printf "hostel.dev/shard=%s" $shard }}
{{- else if $shards }}
{{- $own = printf "hostel.dev/shard notin (%s)" (join "," $shards) }}
{{- end }}
{{- $_ := set $flags "cluster-selector" (list $.Values.clusterSelector $own | compact | join ",") }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hostel.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $.Values.replicas }}
  selector:
    matchLabels: {{- include "hostel.selector" $shard | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{- include "hostel.selector" $shard | nindent 8 }}
    spec:
      serviceAccountName: hostel-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hostel.selector" $shard | nindent 14 }}
      containers:
        - name: operator
          image: {{ quote $image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          args:
            - operator
            - --installed-in={{ $.Release.Namespace }}
            - --lease={{ $.Release.Namespace }}/{{ $name }}
            - --metrics-address=0.0.0.0:9000
            {{- range $flag, $value := $flags }}
            {{- if $value }}
            - {{ printf "--%s=%v" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- if $shard }}
            - --no-ignition-server
            {{- end }}
          env:
            {{- range $name, $value := mergeOverwrite $env $.Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9000}
            - {name: ignition, containerPort: 8443}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: cache, mountPath: /var/cache/hostel}
            {{- if $oidc.secret }}
            - {name: aws, mountPath: /etc/aws, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        {{- if $oidc.secret }}
        - name: aws
          secret:
            secretName: {{ quote $oidc.secret }}
            items:
              - {key: {{ quote $oidc.secretKey }}, path: credentials}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "hostel.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "hostel.selector" $shard | nindent 6 }}
{{- end }}
{{- if or $oidc.bucketName $oidc.region }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: oidc-storage-provider-s3-config
  namespace: kube-public
  labels: {{- include "hostel.labels" . | nindent 4 }}
data:
  name: {{ required "oidcStorageProviderS3.bucketName is missing" $oidc.bucketName | quote }}
  region: {{ required "oidcStorageProviderS3.region is missing" $oidc.region | quote }}
{{- end }}
