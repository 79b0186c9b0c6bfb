apiVersion: v2
name: hostel
description: Hosted Kubernetes control planes with tuned, self-scaling node pools
type: application
version: 0.1.0
appVersion: 0.1.0
