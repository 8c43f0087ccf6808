apiVersion: v2
name: shmwarden
description: Tracks each node's shared memory to its pods, warns before it runs out, and removes orphaned segments
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.22.0-0"
keywords: [shared-memory, prometheus, pytorch, gpu]
