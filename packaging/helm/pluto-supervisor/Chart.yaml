apiVersion: v2
name: pluto-supervisor
description: A Libreswan gateway whose traffic goes on through crashes, rollouts, reloads and rotations
type: application
version: 0.2.0
appVersion: 0.2.0
# DaemonSets can surge from 1.22 on.
kubeVersion: ">=1.22.0-0"
keywords: [ipsec, libreswan, vpn]
