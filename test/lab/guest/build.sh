#!/bin/sh
# Builds the lab's guest in the directory $1: vmlinuz, initrd, disk.img, and the same files as root/. Needs root.
#
# The guest is Debian trixie (Libreswan 5.2). More root file systems lie below /lab/roots:
# bookworm for Libreswan 4.10, and one each for strongSwan 6 and 5.9, whose packages conflict with Libreswan's.
set -eu
out=$1
root=$out/root
rm -rf "$root"
mkdir -p "$out"

# mmdebstrap doesn't read this machine's apt settings.
apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date Acquire::http Acquire::https >"$out/apt.conf"

bootstrap() {
	echo "lab: installing Debian $1 with $3"
	INITRD=No mmdebstrap --quiet --variant=essential --aptopt="$out/apt.conf" \
		--dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
		--include="iproute2,procps,mawk,$3" --customize-hook="${4:-true}" "$1" "$2"
}

# Debian's ovs-monitor-ipsec works with Libreswan, but its package insists on strongSwan.
unpack_monitor='cd "$1/tmp" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq download openvswitch-ipsec &&
	dpkg-deb --fsys-tarfile openvswitch-ipsec_*.deb | tar -x -C "$1" ./usr/share/openvswitch && rm openvswitch-ipsec_*.deb'
gateway=libreswan,nftables,kmod,systemd,dbus,runit,mount
bootstrap trixie "$root" "$gateway,linux-image-cloud-amd64,busybox-static,xz-utils,promtool,podman,crun,catatonit,openvswitch-switch,python3-openvswitch,openssl" "$unpack_monitor"
mkdir -p "$root/lab/roots"
bootstrap bookworm "$root/lab/roots/bookworm" "$gateway"
strongswan=strongswan-charon,strongswan-swanctl,libstrongswan-standard-plugins
bootstrap trixie "$root/lab/roots/strongswan" "$strongswan"
bootstrap bookworm "$root/lab/roots/strongswan5" "$strongswan"

for dir in "$root" "$root/lab/roots/bookworm"; do
	mount --bind /dev "$dir/dev"
	status=0
	chroot "$dir" ipsec checknss >/dev/null || status=$?
	umount "$dir/dev"
	[ "$status" -eq 0 ]
done

echo "lab: making the boot files and the disk"
chroot "$root" sh -eu <<'INITRD'
kernel=$(ls /lib/modules)
mkdir -p /tmp/initrd/dev /tmp/initrd/root
cd /tmp/initrd
cp /usr/bin/busybox .
echo '#!/busybox sh' >init
modprobe -S "$kernel" --show-depends -a virtio_pci virtio_blk ext4 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
	while read -r module; do
		name=$(basename "$module" .xz)
		xz -dcf "$module" >"$name"
		echo "/busybox insmod /$name" >>init
	done
cat >>init <<'INIT'
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /root
/busybox tar -xf /dev/vdb -C /root/lab
exec /busybox switch_root /root /bin/sh /lab/init.sh
INIT
chmod +x init
find . | busybox cpio -o -H newc >/tmp/initrd.cpio
INITRD
mv "$root/tmp/initrd.cpio" "$out/initrd"
cp "$root"/boot/vmlinuz-* "$out/vmlinuz"
rm -f "$out/disk.tmp"
mkfs.ext4 -q -d "$root" "$out/disk.tmp" 6G >/dev/null
mv "$out/disk.tmp" "$out/disk.img"
