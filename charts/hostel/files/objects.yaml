# The objects of an installation, in the order of installing. The chart and `hostel install` both
# read this file; each only works out the variables from its values or flags.
#
# A string that is a dollar sign and a name stands for that variable, which may be of any type.
# `when` names a variable that must be true. All objects also get hostel's two labels.

installation:
  # First in and last out, since it tells later runs of `hostel install` where hostel is installed.
  - object:
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRole
      metadata: {name: hostel-operator}
      rules: $clusterRules
  - object:
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRoleBinding
      metadata: {name: hostel-operator}
      roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hostel-operator}
      subjects: [{kind: ServiceAccount, name: hostel-operator, namespace: $namespace}]
  - when: runsMachines
    object:
      apiVersion: rbac.authorization.k8s.io/v1
      kind: ClusterRole
      metadata:
        name: hostel-for-cluster-api
        labels: {cluster.x-k8s.io/aggregate-to-manager: "true"}
      rules: $clusterApiRules
  - object:
      apiVersion: v1
      kind: ServiceAccount
      metadata: {name: hostel-operator, namespace: $namespace}
  - object:
      apiVersion: rbac.authorization.k8s.io/v1
      kind: Role
      metadata: {name: hostel-operator, namespace: $namespace}
      rules: $namespaceRules
  - object:
      apiVersion: rbac.authorization.k8s.io/v1
      kind: RoleBinding
      metadata: {name: hostel-operator, namespace: $namespace}
      roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hostel-operator}
      subjects: [{kind: ServiceAccount, name: hostel-operator, namespace: $namespace}]
  - when: hasBucket
    object:
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: oidc-storage-provider-s3-config, namespace: kube-public}
      data: {name: $bucket, region: $region}
  - when: serviceMonitor
    object:
      apiVersion: monitoring.coreos.com/v1
      kind: ServiceMonitor
      metadata: {name: hostel-operator, namespace: $namespace}
      spec:
        selector: {matchLabels: {app.kubernetes.io/component: metrics}}
        # The label `namespace` of a metric is that of the cluster or pool that it is about.
        endpoints: [{port: metrics, honorLabels: true}]
  - when: alerts
    object:
      apiVersion: monitoring.coreos.com/v1
      kind: PrometheusRule
      metadata: {name: hostel-operator, namespace: $namespace}
      spec: $alertRules
  - when: dashboard
    object:
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: hostel-dashboard
        namespace: $namespace
        labels: {grafana_dashboard: "1"}
      data: {hostel.json: $dashboardText}
  - when: runsIgnition
    object:
      apiVersion: v1
      kind: Service
      metadata: {name: hostel-ignition, namespace: $namespace, annotations: $ignitionAnnotations}
      spec:
        type: $ignitionType
        selector: {app.kubernetes.io/name: hostel, app.kubernetes.io/component: operator}
        ports: [{name: https, port: 443, targetPort: ignition}]

# For each entry of policies.yaml. Beside HyperShift, the clusters and machines are its own to guard.
policy:
  - when: guarded
    object:
      apiVersion: admissionregistration.k8s.io/v1
      kind: ValidatingAdmissionPolicy
      metadata: {name: $name}
      spec: $policy
  - when: guarded
    object:
      apiVersion: admissionregistration.k8s.io/v1
      kind: ValidatingAdmissionPolicyBinding
      metadata: {name: $name}
      spec:
        policyName: $name
        validationActions: [Deny]
        # The API server ignores this for a policy without parameters.
        paramRef: {selector: {}, parameterNotFoundAction: Allow}

# For the first operator, and for that of each shard.
operator:
  # Made first and removed last, since it tells which shards are installed.
  - object:
      apiVersion: v1
      kind: Service
      metadata: {name: $name, namespace: $namespace, labels: $metricsLabels}
      spec:
        clusterIP: None
        selector: $podLabels
        ports: [{name: metrics, port: 9000, targetPort: metrics}]
  - object:
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata: {name: $name, namespace: $namespace}
      spec: {maxUnavailable: 1, selector: {matchLabels: $podLabels}}
  - object:
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: $name, namespace: $namespace}
      spec:
        replicas: $replicas
        selector: {matchLabels: $podLabels}
        strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
        template:
          metadata: {labels: $podLabels}
          spec:
            serviceAccountName: hostel-operator
            enableServiceLinks: false
            # The user is the image's, so that a cluster that assigns users may.
            securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: $podLabels}
            containers:
              - name: operator
                image: $image
                imagePullPolicy: $imagePullPolicy
                args: $args
                env: $env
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
                resources: {requests: {cpu: 50m, memory: 128Mi}}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                  readOnlyRootFilesystem: true
                terminationMessagePolicy: FallbackToLogsOnError
                volumeMounts:
                  - {name: scratch, mountPath: /tmp}
                  - {name: cache, mountPath: /var/cache/hostel}
                  - {name: aws, mountPath: /etc/aws, readOnly: true}
            volumes:
              # For the programs that the Ignition server hands to cloud machines, and for unpacking them.
              - {name: scratch, emptyDir: {}}
              - {name: cache, emptyDir: {}}
              - {name: aws, projected: $credentials}
