apiVersion: v1
kind: ConfigMap
metadata: {name: hardening, namespace: clusters}
data:
  config: |
    apiVersion: machineconfiguration.openshift.io/v1
    kind: MachineConfig
    metadata: {name: 50-hardening}
    spec:
      kernelArguments: [nosmt]
      config:
        ignition: {version: 3.2.0}
        storage:
          files:
            - path: /etc/motd
              mode: 0644
              contents: {source: "data:,Authorised%20use%20only"}
