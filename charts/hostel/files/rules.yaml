# What the operator may do in the management cluster, for the chart and for `hostel install` alike.
# An entry is granted if any of its controllers runs; one that names none is always granted.
operator:
  - namespaced: true
    rules:
      - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
      - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hostel-operator], verbs: [get, patch]}
  - rules:
      - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
      - {apiGroups: [hypershift.openshift.io], resources: [hostedclusters, nodepools], verbs: [get, list, watch]}
      # Kubeconfigs, pull secrets and configuration lie beside HostedClusters, in any namespace.
      - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
      - {apiGroups: [""], resources: [events], verbs: [create]}

  # The operator installs and upgrades its CRDs, and can write no others.
  - controllers: [control-plane, nodepool, ignition, machines]
    rules:
      - apiGroups: [apiextensions.k8s.io]
        resources: [customresourcedefinitions]
        resourceNames:
          - hostedclusters.hypershift.openshift.io
          - nodepools.hypershift.openshift.io
          - clusterpolicies.hostel.dev
          - machinedeployments.cluster.x-k8s.io
          - machinehealthchecks.cluster.x-k8s.io
          - machines.cluster.x-k8s.io
          - machinesets.cluster.x-k8s.io
          - awsmachines.infrastructure.cluster.x-k8s.io
          - awsmachinetemplates.infrastructure.cluster.x-k8s.io
          - hostelcontrolplanes.controlplane.hostel.dev
          - localmachines.infrastructure.hostel.dev
          - localmachinetemplates.infrastructure.hostel.dev
          - usermachines.infrastructure.hostel.dev
        verbs: [create, patch]
  - controllers: [control-plane, nodepool, ignition, machines, scaler]
    rules:
      - apiGroups: [apiextensions.k8s.io]
        resources: [customresourcedefinitions]
        resourceNames: [capacitypolicies.hostel.dev]
        verbs: [create, patch]

  - controllers: [control-plane, nodepool]
    rules:
      - {apiGroups: [hostel.dev], resources: [clusterpolicies], verbs: [list, watch]}

  - controllers: [control-plane]
    rules:
      - {apiGroups: [hypershift.openshift.io], resources: [hostedclusters, hostedclusters/status, nodepools/status], verbs: [patch]}
      - {apiGroups: [hypershift.openshift.io], resources: [hostedclusters/finalizers], verbs: [update]}
      - {apiGroups: [hypershift.openshift.io], resources: [nodepools], verbs: [patch, delete]}
      - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create, patch, delete]}
      - {apiGroups: [""], resources: [namespaces, services, persistentvolumeclaims], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
      # API servers are kept from the nodes' addresses and pod ranges.
      - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
      # A deleted cluster takes along the machines of pools that were forced out.
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments, machinesets], verbs: [list, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, watch, delete]}
      # A sleeping cluster's Service leads to the operator.
      - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, patch, delete]}
      # Backups read etcd, and every kind of machine.
      - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
      - {apiGroups: [infrastructure.hostel.dev], resources: [localmachines, localmachinetemplates, usermachines], verbs: [list]}
      # On AWS: the shapes of instance types, and tags.
      - {apiGroups: [hostel.dev], resources: [capacitypolicies], verbs: [list, watch]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachines], verbs: [list, watch, patch]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachinetemplates], verbs: [list, watch]}

  - controllers: [nodepool]
    rules:
      - {apiGroups: [hypershift.openshift.io], resources: [nodepools, nodepools/status], verbs: [patch]}
      - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments, machinesets, machinehealthchecks], verbs: [list, watch, create, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, watch, patch, delete]}
      - {apiGroups: [infrastructure.hostel.dev], resources: [localmachinetemplates], verbs: [list, watch, create, patch, delete]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachinetemplates], verbs: [list, watch, create, patch, delete]}

  - controllers: [ignition]
    namespaced: true
    rules:
      - {apiGroups: [""], resources: [services], verbs: [list, watch]}
      - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - controllers: [ignition]
    rules:
      - {apiGroups: [""], resources: [secrets], verbs: [patch]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinesets, machines], verbs: [get, list, watch, patch]}

  - controllers: [machines]
    rules:
      - {apiGroups: [hypershift.openshift.io], resources: [hostedclusters/status], verbs: [patch]}
      - {apiGroups: [""], resources: [secrets], verbs: [create, patch]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments, machinehealthchecks], verbs: [get, list, watch, patch]}
      - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machinesets, machines], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments/status, machinehealthchecks/status, machinesets/status, machines/status], verbs: [patch]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments/finalizers, machinesets/finalizers, machines/finalizers], verbs: [update]}
      - {apiGroups: [controlplane.hostel.dev], resources: [hostelcontrolplanes], verbs: [list, watch, create, patch]}
      - {apiGroups: [controlplane.hostel.dev], resources: [hostelcontrolplanes/status], verbs: [patch]}
      - {apiGroups: [infrastructure.hostel.dev], resources: [usermachines], verbs: [get, list, create, patch, delete]}
      - {apiGroups: [infrastructure.hostel.dev], resources: [usermachines/status], verbs: [patch]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachines], verbs: [get, list, watch, create, patch, delete]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachines/status], verbs: [patch]}
      - {apiGroups: [infrastructure.cluster.x-k8s.io], resources: [awsmachinetemplates], verbs: [get]}

  - controllers: [tuning]
    rules:
      - {apiGroups: [hypershift.openshift.io], resources: [hostedclusters/status], verbs: [patch]}
      - {apiGroups: [""], resources: [configmaps], verbs: [create, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [list, watch]}

  - controllers: [scaler]
    rules:
      - {apiGroups: [hostel.dev], resources: [capacitypolicies], verbs: [get, list, watch, patch]}
      - {apiGroups: [hostel.dev], resources: [capacitypolicies/status], verbs: [patch]}
      - {apiGroups: [hypershift.openshift.io], resources: [nodepools], verbs: [create, patch, delete]}
      - {apiGroups: [cluster.x-k8s.io], resources: [machinedeployments, machinesets, machines], verbs: [get, list, watch, patch]}

# What Cluster API's manager gets, by aggregation. It has rights to infrastructure.cluster.x-k8s.io already.
clusterApi:
  - apiGroups: [infrastructure.hostel.dev]
    resources: [localmachines, localmachinetemplates, usermachines]
    verbs: [get, list, watch, create, update, patch, delete]
  - {apiGroups: [controlplane.hostel.dev], resources: [hostelcontrolplanes], verbs: [get, list, watch, update, patch, delete]}
