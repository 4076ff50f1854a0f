#!/bin/sh
# Puts the kernel of the Debian suite $2 in the directory $1, for the guest in the directory $3: vmlinuz, initrd and modules/. Needs root.
set -eu
out=$1
suite=$2
guest=$3
tree=$out/tree
rm -rf "$out"
mkdir -p "$out/initrd.d"

# A suite of backports has only what is newer than in its release.
release=${suite%-backports}
add_suite="sed -i -n -e p -e '1s/ $release / $suite /p' \"\$1/etc/apt/sources.list\""
[ "$suite" != "$release" ] || add_suite=true
mmdebstrap --quiet --variant=extract --aptopt="$guest/apt.conf" --setup-hook="$add_suite" --include="linux-image-cloud-amd64/$suite" "$release" "$tree"

# The kernel is in /boot, or in newer packages beside its modules.
cp "$(find "$tree" -type f -name 'vmlinuz*')" "$out/vmlinuz"
modules=$(find "$tree" -maxdepth 3 -type d -path '*/lib/modules')
kernel=$(ls "$modules")
mkdir -p "$out/base/lib"
mv "$modules" "$out/base/lib/modules"
# The guest unpacks these at each boot.
(cd "$out/base/lib/modules/$kernel/kernel" && rm -rf drivers/scsi drivers/infiniband drivers/net/ethernet fs/xfs fs/btrfs fs/nfs* fs/smb fs/cifs fs/ceph)

# The guest's own programs index them, and its initrd gets this kernel's modules in place of its own.
mount --bind "$out" "$guest/root/mnt"
cp "$guest/initrd" "$out/initrd"
chroot "$guest/root" sh -eu -s "$kernel" <<'INITRD'
depmod -b /mnt/base "$1"
cd /mnt/initrd.d
busybox cpio -i <../initrd
rm -f ./*.ko
grep -v insmod init | tail -n +2 >../rest
echo '#!/busybox sh' >init
modprobe -d /mnt/base -S "$1" --show-depends -a virtio_pci virtio_blk ext4 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
	while read -r module; do
		name=$(basename "$module" .xz)
		xz -dcf "$module" >"$name"
		echo "/busybox insmod /$name" >>init
	done
cat ../rest >>init
find . | busybox cpio -o -H newc >../initrd
INITRD
rm -rf "$tree" "$out/initrd.d" "$out/rest"
mv "$out/base/lib/modules" "$out/modules"
