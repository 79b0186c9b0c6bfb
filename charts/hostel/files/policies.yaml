# The specs of hostel's ValidatingAdmissionPolicies by name, for the chart, `hostel install` and `hostel up` alike.
# They judge an object by its state and never by who asks, since the operator may have the user's identity.
#
# Those with a paramKind are bound to every object of that kind in the request's namespace. They ignore failures:
# while that kind has no CRD, there is nothing to protect and a failure would refuse every deletion.
#
# matchConstraints spells out its defaults: it is applied as one value, which would otherwise conflict with the stored one.

hostel-protected:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [DELETE], apiGroups: [hypershift.openshift.io], apiVersions: ["*"], resources: [hostedclusters, nodepools], scope: "*"}
  validations:
    - expression: >-
        has(oldObject.metadata.deletionTimestamp) ||
        oldObject.metadata.?annotations[?'hostel.dev/protected'].orValue('false') == 'false'
      reason: Forbidden
      messageExpression: >-
        'it is protected; to delete it, first run `kubectl -n ' + request.namespace + ' annotate ' +
        request.resource.resource + ' ' + oldObject.metadata.name + ' hostel.dev/protected-`'

hostel-protected-pools:
  failurePolicy: Ignore
  paramKind: {apiVersion: hypershift.openshift.io/v1beta1, kind: NodePool}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [DELETE], apiGroups: [hypershift.openshift.io], apiVersions: ["*"], resources: [hostedclusters], scope: "*"}
  validations:
    - expression: >-
        params.spec.clusterName != oldObject.metadata.name ||
        has(oldObject.metadata.deletionTimestamp) || has(params.metadata.deletionTimestamp) ||
        params.metadata.?annotations[?'hostel.dev/protected'].orValue('false') == 'false'
      reason: Forbidden
      messageExpression: >-
        'its NodePool ' + params.metadata.name + ' is protected; to delete both, first run `kubectl -n ' +
        request.namespace + ' annotate nodepools ' + params.metadata.name + ' hostel.dev/protected-`'

# The garbage collector takes the finalizer `orphan` off at once. An operator that had not seen it
# would then destroy what the user asked to keep.
hostel-orphaning:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [hypershift.openshift.io], apiVersions: ["*"], resources: [hostedclusters, nodepools], scope: "*"}
  validations:
    - expression: >-
        !has(oldObject.metadata.deletionTimestamp) ||
        !('orphan' in oldObject.metadata.?finalizers.orValue([])) ||
        'orphan' in object.metadata.?finalizers.orValue([]) ||
        !object.metadata.?finalizers.orValue([]).exists(it, it in ['hypershift.openshift.io/finalizer', 'hostel.dev/cloud-resources'])
      reason: Forbidden
      message: the finalizer `orphan` stays until hostel's operator has seen it; start the operator

hostel-cluster-namespaces:
  failurePolicy: Ignore
  paramKind: {apiVersion: hypershift.openshift.io/v1beta1, kind: HostedCluster}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {operations: [DELETE], apiGroups: [""], apiVersions: [v1], resources: [namespaces], scope: "*"}
  validations:
    - expression: has(oldObject.metadata.deletionTimestamp)
      reason: Forbidden
      messageExpression: >-
        'it holds HostedCluster ' + params.metadata.name + '; first run `hostel destroy cluster -n ' +
        oldObject.metadata.name + ' --name ' + params.metadata.name + '`, and likewise for its other clusters'

hostel-control-plane-namespaces:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {matchLabels: {hostel.dev/managed-by: control-plane}}
    resourceRules:
      - {operations: [DELETE], apiGroups: [""], apiVersions: [v1], resources: [namespaces], scope: "*"}
  variables:
    - name: cluster
      expression: oldObject.metadata.?annotations[?'hypershift.openshift.io/cluster'].orValue('').split('/')
  validations:
    - expression: >-
        size(variables.cluster) != 2 || has(oldObject.metadata.deletionTimestamp) ||
        oldObject.metadata.?annotations[?'hostel.dev/allow-deletion'].orValue('') == 'true'
      reason: Forbidden
      messageExpression: >-
        'it holds the control plane and the machines of a hosted cluster; to delete them, run `hostel destroy cluster -n ' +
        variables.cluster[0] + ' --name ' + variables.cluster[1] + '`'

hostel-machines:
  matchConstraints:
    matchPolicy: Equivalent
    objectSelector: {}
    namespaceSelector: {matchLabels: {hostel.dev/managed-by: control-plane}}
    resourceRules:
      - {operations: [DELETE], apiGroups: [cluster.x-k8s.io], apiVersions: ["*"], resources: [clusters, machinedeployments, machinesets], scope: "*"}
  variables:
    - name: allowed
      expression: >-
        has(oldObject.metadata.deletionTimestamp) || namespaceObject.status.phase == 'Terminating' ||
        oldObject.metadata.?annotations[?'hostel.dev/allow-deletion'].orValue('') == 'true'
    - name: pool
      expression: oldObject.metadata.?annotations[?'hypershift.openshift.io/nodePool'].orValue('').split('/')
    # A deployment deletes its old sets once they are empty.
    - name: retired
      expression: >-
        request.resource.resource == 'machinesets' && has(oldObject.metadata.ownerReferences) &&
        oldObject.spec.?replicas.orValue(1) == 0
  validations:
    - expression: size(variables.pool) != 2 || variables.allowed || variables.retired
      reason: Forbidden
      messageExpression: >-
        'it holds the machines of a NodePool; to delete them, run `hostel destroy nodepool -n ' + variables.pool[0] +
        ' --name ' + variables.pool[1] + '`, and to replace one, delete its Machine'
    - expression: >-
        request.resource.resource != 'clusters' || variables.allowed ||
        oldObject.metadata.?labels[?'hostel.dev/managed-by'].orValue('') != 'machines'
      reason: Forbidden
      message: it holds the machines of a hosted cluster; to delete them, run `hostel destroy cluster`

# The API server deletes a CRD's objects without asking any policy. A Cluster API that was installed
# later has written over hostel's CRDs and left the annotation, but it labels them as its own.
hostel-definitions:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {matchExpressions: [{key: cluster.x-k8s.io/provider, operator: DoesNotExist}]}
    resourceRules:
      - {operations: [DELETE], apiGroups: [apiextensions.k8s.io], apiVersions: [v1], resources: [customresourcedefinitions], scope: "*"}
  validations:
    - expression: >-
        !oldObject.metadata.?annotations[?'hostel.dev/release'].hasValue() ||
        !oldObject.spec.group.matches('(hypershift[.]openshift[.]io|cluster[.]x-k8s[.]io|hostel[.]dev)$') ||
        has(oldObject.metadata.deletionTimestamp) ||
        oldObject.metadata.?annotations[?'hostel.dev/allow-deletion'].orValue('') == 'true'
      reason: Forbidden
      message: hostel keeps its clusters and machines in this kind; to remove hostel, run `hostel uninstall`
