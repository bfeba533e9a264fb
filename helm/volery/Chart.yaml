apiVersion: v2
name: volery
description: A cluster job scheduler that measures its network and survives its faults
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
