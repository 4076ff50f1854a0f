#!/bin/sh
# Builds a Kubernetes node in the directory $1, with the apt settings of the guest in $2. It has no Libreswan. Needs root.
set -eu
rm -rf "$1.tmp"
mmdebstrap --quiet --variant=essential --aptopt="$2/apt.conf" \
	--dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
	--include=iproute2,procps,mawk,systemd,dbus,mount,containerd,crun,catatonit,etcd-server,openssl trixie "$1.tmp"
mv "$1.tmp" "$1"
