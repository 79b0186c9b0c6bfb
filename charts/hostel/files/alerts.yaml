groups:
  - name: hostel
    rules:
      - alert: HostelHasNoLeader
        expr: max by (job) (hostel_leader) < 1 or absent(hostel_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No hostel operator leads. Clusters keep running, but nothing is repaired, scaled or renewed.
      - alert: HostelClusterNotServedOnce
        expr: sum by (namespace, name) (hostel_cluster_served) != 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Cluster {{ $labels.namespace }}/{{ $labels.name }} is served by {{ $value }} shards. Exactly one must select it and run.
      - alert: HostelControllerFailing
        expr: >-
          sum by (controller) (rate(hostel_reconciles_total{result="error"}[10m]))
          > 0.5 * sum by (controller) (rate(hostel_reconciles_total[10m]))
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Most passes of the controller {{ $labels.controller }} fail. The leader's log says why.
      - alert: HostelCertificateExpiring
        # A renewal moves the expiry, so certificates with short lifetimes do not fire.
        expr: >-
          hostel_certificate_expiry_timestamp_seconds - time() < 7 * 86400
          and changes(hostel_certificate_expiry_timestamp_seconds[7d]) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate {{ $labels.certificate }} of cluster {{ $labels.namespace }}/{{ $labels.name }} expires within a week.
      - alert: HostelPoolShortOfNodes
        expr: hypershift_nodepools_available_replicas < hypershift_nodepools_size
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.name }} has fewer available nodes than it asks for.
      - alert: HostelPoolDeletionStuck
        expr: hypershift_nodepools_deleting_duration_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.name }} has been deleting for over an hour.
      - alert: HostelBackupFailing
        expr: hostel_backup_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backups of cluster {{ $labels.namespace }}/{{ $labels.name }} fail. `hostel status` says why.
      - alert: HostelBackupOverdue
        expr: time() - hostel_backup_due_timestamp_seconds > 3600
        labels: {severity: critical}
        annotations:
          summary: The backup of cluster {{ $labels.namespace }}/{{ $labels.name }} has been due for over an hour.
      - alert: HostelUpgradeHalted
        expr: hostel_upgrade_failed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The upgrade of cluster {{ $labels.namespace }}/{{ $labels.name }} has failed, and halts the waves after it.
