#!/bin/sh
# Builds Debian trixie with Libreswan, rpm and the reference policy for SELinux in the directory $1, with the apt settings of the guest in $2. Needs root.
set -eu
rm -rf "$1.tmp"
mmdebstrap --quiet --variant=essential --aptopt="$2/apt.conf" \
	--dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
	--include=iproute2,procps,mawk,libreswan,nftables,kmod,systemd,dbus,mount,rpm,policycoreutils,selinux-policy-default \
	--chrooted-customize-hook='ipsec checknss >/dev/null' trixie "$1.tmp"
# The lab's own processes, and the hosts without a policy, stay in the kernel's domain.
echo '(typepermissive kernel_t)' >"$1.tmp/tmp/lab.cil"
chroot "$1.tmp" semodule --noreload --install /tmp/lab.cil
mv "$1.tmp" "$1"
