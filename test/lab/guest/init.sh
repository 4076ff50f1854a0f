#!/bin/sh
# The guest's PID 1: runs /lab/run.sh, sends its output and files to the machine outside, and powers off.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm /lab/hosts /lab/out
mount -t devpts pts /dev/pts
ln -s /proc/self/fd /dev/fd
mount -t cgroup2 cgroup /sys/fs/cgroup
echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
for dir in /run /tmp /dev/shm /lab/hosts; do mount -t tmpfs tmpfs $dir; done
[ ! -d /lab/modules ] || mount --bind /lab/modules /usr/lib/modules
modprobe -a virtio_console virtio_rng overlay veth bridge xfrm_user esp4 esp6 xfrm_interface nf_tables \
	gcm seqiv echainiv authenc
sysctl -qw fs.inotify.max_user_instances=1024 net.ipv4.neigh.default.gc_thresh3=8192
ulimit -n 65536
# The meters run ahead of the hosts, or they would measure their own wait for the CPU.
mkdir /sys/fs/cgroup/meters
echo 1000 >/sys/fs/cgroup/meters/cpu.weight
echo $$ >/sys/fs/cgroup/meters/cgroup.procs
# When the kernel patches its own code, QEMU 7.2 may run a stale breakpoint on the other CPU, which panics. So that CPU
# starts only now, and the switches that scenarios would flip back and forth are turned on for good.
for hook in prerouting input forward output postrouting; do
	echo "table inet pin { chain $hook { type filter hook $hook priority 0; }; }"
done | nft -f -
mkdir /sys/fs/cgroup/pin
echo 50000 >/sys/fs/cgroup/pin/cpu.max
echo 1 >/sys/devices/system/cpu/cpu1/online
until [ -e /dev/vport*p1 ]; do sleep 0.05; done

{
	echo "lab: the guest runs Linux $(uname -r)"
	taskset 3 sh /lab/run.sh
} >"$(echo /dev/vport*p1)" 2>&1
echo $? >/lab/out/exit
tar -cf /dev/vdc -C /lab/out .
sync
busybox poweroff -f
