# Valid for upstream and for hostel. Together they have every object that the mutations descend into.
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: reserved}
spec:
  clusterName: one
  release: {image: "1.34.3"}
  replicas: 2
  management:
    upgradeType: Replace
    replace: {strategy: RollingUpdate, rollingUpdate: {maxSurge: 2, maxUnavailable: 25%}}
  config: [{name: files}]
  tuningConfig: [{name: tuning}]
  nodeLabels: {example.com/tier: batch}
  taints: [{key: example.com/batch, value: only, effect: NoSchedule}]
  nodeDrainTimeout: 10m
  platform:
    type: AWS
    aws:
      instanceType: m5.large
      subnet: {id: subnet-1}
      rootVolume: {size: 40, type: gp3}
      securityGroups: [{filters: [{name: "tag:Name", values: [workers]}]}]
      resourceTags: [{key: team, value: batch}]
      placement:
        capacityReservation: {id: cr-0123456789abcdef0}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: spot}
spec:
  clusterName: one
  release: {image: "1.34.3"}
  arch: arm64
  autoScaling: {min: 1, max: 3}
  management: {upgradeType: InPlace, inPlace: {maxUnavailable: 1}}
  platform:
    type: AWS
    aws:
      instanceType: m6g.large
      subnet: {filters: [{name: "tag:Name", values: [private]}]}
      placement: {marketType: Spot, spot: {maxPrice: "0.25"}}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: NodePool
metadata: {name: joined}
spec:
  clusterName: one
  release: {image: "1.34.3"}
  autoScaling: {min: 1, max: 1}
  management: {upgradeType: Replace}
  platform: {type: None}
---
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: cloud}
spec:
  release: {image: "1.34.3"}
  controlPlaneRelease: {image: "1.34.3"}
  infraID: cloud-x1
  clusterID: 11111111-2222-4333-8444-555555555555
  pullSecret: {name: pull}
  sshKey: {name: ssh}
  fips: false
  autoscaling: {scaleDown: {}, expanders: [Random], balancingIgnoredLabels: [a]}
  capabilities: {disabled: [Insights], enabled: [baremetal]}
  configuration:
    proxy: {httpProxy: "http://proxy.example:3128", trustedCA: {name: ca}}
  dns: {baseDomain: example.com, baseDomainPrefix: a, publicZoneID: Z1, privateZoneID: Z2}
  etcd:
    managementType: Managed
    managed:
      storage:
        type: PersistentVolume
        persistentVolume: {storageClassName: fast}
        restoreSnapshotURL: ["s3://bucket/snapshot"]
  imageContentSources: [{source: a.example/app, mirrors: [b.example/app]}]
  labels: {a: b}
  nodeSelector: {a: b}
  tolerations: [{key: a}]
  monitoring: {metricsForwarding: {mode: Forward}}
  networking:
    networkType: Other
    allocateNodeCIDRs: Enabled
    clusterNetwork: [{cidr: 10.128.0.0/14, hostPrefix: 23}]
    serviceNetwork: [{cidr: 172.30.0.0/16}]
    machineNetwork: [{cidr: 10.0.0.0/16}]
    apiServer: {port: 6443, advertiseAddress: 172.20.0.1, allowedCIDRBlocks: [192.0.2.0/24]}
  secretEncryption: {type: aescbc, aescbc: {activeKey: {name: key}}}
  services:
    - {service: APIServer, servicePublishingStrategy: {type: LoadBalancer, loadBalancer: {hostname: api.example.com}}}
    - {service: Ignition, servicePublishingStrategy: {type: NodePort, nodePort: {address: 192.0.2.1}}}
    - {service: Konnectivity, servicePublishingStrategy: {type: Route, route: {hostname: k.example.com}}}
    - {service: OAuthServer, servicePublishingStrategy: {type: Route}}
  platform:
    type: AWS
    aws:
      region: eu-west-1
      additionalAllowedPrincipals: [a]
      cloudProviderConfig: {vpc: vpc-1, subnet: {id: subnet-1}}
      resourceTags: [{key: team, value: batch}]
      serviceEndpoints: [{name: ec2, url: "https://ec2.example"}]
      sharedVPC:
        localZoneID: Z3
        rolesRef:
          controlPlaneARN: &role arn:aws:iam::123456789012:role/a
          ingressARN: *role
      rolesRef:
        controlPlaneOperatorARN: *role
        imageRegistryARN: *role
        ingressARN: *role
        kubeCloudControllerARN: *role
        networkARN: *role
        nodePoolManagementARN: *role
        storageARN: *role
---
apiVersion: hypershift.openshift.io/v1beta1
kind: HostedCluster
metadata: {name: joined}
spec:
  release: {image: "1.34.3"}
  pullSecret: {name: pull}
  platform: {type: None}
  etcd:
    managementType: Unmanaged
    unmanaged: {endpoint: "https://etcd.example", tls: {clientSecret: {name: etcd}}}
  services:
    - {service: APIServer, servicePublishingStrategy: {type: LoadBalancer}}
    - {service: Ignition, servicePublishingStrategy: {type: Route}}
    - {service: Konnectivity, servicePublishingStrategy: {type: Route}}
    - {service: OAuthServer, servicePublishingStrategy: {type: Route}}
