apiVersion: machineconfiguration.openshift.io/v1
kind: MachineConfig
metadata:
  name: 50-base
  creationTimestamp: null
  labels: {machineconfiguration.openshift.io/role: worker}
spec:
  fips: false
  kernelType: default
  osImageURL: ""
  kernelArguments: [hugepagesz=1G hugepages=4, hugepagesz=2M, hugepages=4]
  config:
    ignition: {version: 3.4.0, config: {}, timeouts: {}}
    networkd: {}
    storage:
      directories:
        - {path: /srv/data, mode: 0750, user: {id: 1000}, group: {name: adm}}
      files:
        - path: /etc/motd
          mode: 0640
          contents: {source: "data:,hello%0A"}
      links:
        - {path: /etc/greeting, target: motd}
    systemd:
      units:
        - name: hello.service
          enabled: true
          contents: |
            [Service]
            ExecStart=/bin/true
            [Install]
            WantedBy=multi-user.target
          dropins:
            - {name: 10-nice.conf, contents: "[Service]\nNice=5\n"}
        - {name: noisy.timer, mask: true}
    passwd:
      users:
        - {name: core, sshAuthorizedKeys: [ssh-ed25519 AAAApool], passwordHash: $6$hunter2}
---
apiVersion: machineconfiguration.openshift.io/v1
kind: KubeletConfig
metadata: {name: pods}
spec:
  logLevel: 3
  machineConfigPoolSelector: {matchLabels: {a: b}}
  kubeletConfig: {maxPods: 300, podPidsLimit: 4096, systemReserved: {memory: 1Gi, cpu: 500m}}
---
apiVersion: machineconfiguration.openshift.io/v1
kind: ContainerRuntimeConfig
metadata: {name: runtime}
spec:
  containerRuntimeConfig: {logLevel: debug, logSizeMax: 50Mi, pidsLimit: 2048}
---
apiVersion: operator.openshift.io/v1alpha1
kind: ImageContentSourcePolicy
metadata: {name: team}
spec:
  repositoryDigestMirrors:
    - {source: images.example/team, mirrors: ["a.example:5000/team"]}
---
apiVersion: config.openshift.io/v1
kind: ImageDigestMirrorSet
metadata: {name: sealed}
spec:
  imageDigestMirrors:
    - source: sealed.example
      mirrors: [near.example/sealed, far.example]
      mirrorSourcePolicy: NeverContactSource
