{{- if include "hostel.runs" (list $ (list "ignition")) }}
{{- $type := .Values.ignitionServiceType | default (ternary "LoadBalancer" "NodePort" (empty .Values.nodeAddress)) }}
{{- if not (or .Values.ignitionAddress (eq $type "LoadBalancer") (and (eq $type "NodePort") .Values.nodeAddress)) }}
{{- fail "without a load balancer, machines need to be told where the Ignition server is; set ignitionAddress" }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "hostel.metadata" (list $ "hostel-ignition") | nindent 2 }}
  {{- with .Values.ignitionServiceAnnotations }}
  annotations:
    {{- range $key, $value := . }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
  {{- end }}
spec:
  type: {{ $type }}
  selector: {{- include "hostel.selector" "" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: ignition}
{{- end }}
