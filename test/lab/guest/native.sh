#!/bin/sh
# PID 1 of a native run, in mount, network and PID namespaces of its own.
# Runs $2/run.sh in the guest's root file system $1, and leaves its files in $3.
set -eu
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
mount --bind "$1" "$1"
cd "$1"
mkdir -p lab/files lab/hosts lab/out
for dir in run tmp dev lab/hosts; do mount -t tmpfs tmpfs $dir; done
cp -a /dev/null /dev/zero /dev/random /dev/urandom dev/
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
mount -t sysfs -o ro sys sys
mount --bind "$2/files" lab/files
mount --bind "$3" lab/out
cp "$2/tests" "$2/run.sh" lab/
exec chroot . sh /lab/run.sh
