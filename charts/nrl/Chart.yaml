apiVersion: v2
name: nrl
description: Reinforcement-learning post-training of language models on Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
