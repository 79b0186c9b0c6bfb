# Backups, upgrade waves and sleep for the clusters labelled tier=dev. Put in your own bucket and key.
apiVersion: hostel.dev/v1alpha1
kind: ClusterPolicy
metadata: {name: teams, namespace: clusters}
spec:
  selector: {matchLabels: {tier: dev}}
  backup:
    schedule: "0 * * * *"
    keep: 48
    destination: s3://backups/hostel
    recipients: [age1ukvx92klp69dwv9pw4rnujdwy4s7wvvun8k2at95vrtja4f6f5ss2x8eqa]
  upgrade:
    maxConcurrent: 2
    soak: 10m
    windows: [{days: [Sat], start: "02:00", length: 4h, timeZone: UTC}]
  sleep: {afterIdle: 30m}
