apiVersion: v2
name: skillcell
description: Runs agents' skill scripts in single-use pods.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
