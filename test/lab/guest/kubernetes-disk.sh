#!/bin/sh
# Makes the disk $4 of a cluster with one node: the root in $1, Kubernetes and Helm from the directory $2, and the OCI archive $3.
# All that would be slow under emulation is done here. It runs as root, in mount, network and PID namespaces of its own.
set -eu
root=$4.root
rm -rf "$root" "$4.tmp"
cp -a "$1" "$root"
for program in kubelet kube-apiserver kube-controller-manager kube-scheduler kubectl helm; do cp -L "$2/$program" "$root/usr/local/bin/"; done
cp "$3" "$root/tmp/image.tar"
cd "$root"
mkdir -p etc/kubernetes etc/cni/net.d root/.kube var/lib/kubelet

# One self-signed certificate serves every server, and one token every client.
chroot . openssl req -quiet -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 -subj /CN=lab -addext subjectAltName=IP:127.0.0.1 \
	-keyout /etc/kubernetes/key.pem -out /etc/kubernetes/cert.pem
chroot . openssl pkey -in /etc/kubernetes/key.pem -pubout -out /etc/kubernetes/public.pem
chroot . openssl rand -hex 16 >etc/kubernetes/token
echo "$(cat etc/kubernetes/token),lab,lab,system:masters" >etc/kubernetes/tokens.csv
cat >root/.kube/config <<END
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority: /etc/kubernetes/cert.pem}}]
users: [{name: lab, user: {token: "$(cat etc/kubernetes/token)"}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
END
chmod 600 root/.kube/config

cat >etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
tlsCertFile: /etc/kubernetes/cert.pem
tlsPrivateKeyFile: /etc/kubernetes/key.pem
cgroupDriver: systemd
failSwapOn: false
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
# A changed Secret reaches its pod at the next sync, which is a minute by default.
syncFrequency: 10s
END
# Pods on the host's network use no plugin, but the node is not ready without a list.
echo '{"cniVersion": "1.0.0", "name": "lo", "plugins": [{"type": "loopback"}]}' >etc/cni/net.d/lo.conflist
cat >etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {BinaryName = "/usr/bin/crun", SystemdCgroup = true}
END

# The control plane would have machines of its own, so it stands behind the pods in the queue for the CPU.
service() {
	name=$1
	shift
	printf '[Service]\nExecStart=%s\nEnvironment=GOGC=400\nRestart=always\nRestartSec=2\n' "$*" >"etc/systemd/system/$name.service"
}
mkdir -p etc/systemd/system/system.slice.d
printf '[Slice]\nCPUWeight=10\n' >etc/systemd/system/system.slice.d/lab.conf
client='--kubeconfig /root/.kube/config'
service etcd /usr/bin/etcd --data-dir /run/etcd --unsafe-no-fsync --log-level error \
	--listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
	--listen-peer-urls http://127.0.0.1:2380 --initial-advertise-peer-urls http://127.0.0.1:2380 --initial-cluster default=http://127.0.0.1:2380
service kube-apiserver /usr/local/bin/kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 \
	--endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --token-auth-file /etc/kubernetes/tokens.csv \
	--tls-cert-file /etc/kubernetes/cert.pem --tls-private-key-file /etc/kubernetes/key.pem --service-account-issuer lab \
	--service-account-key-file /etc/kubernetes/public.pem --service-account-signing-key-file /etc/kubernetes/key.pem \
	--disable-admission-plugins ServiceAccount,TaintNodesByCondition --kubelet-preferred-address-types InternalIP --enable-priority-and-fairness=false
service kube-controller-manager /usr/local/bin/kube-controller-manager "$client" --leader-elect=false --secure-port 0 --controllers daemonset,garbagecollector
service kube-scheduler /usr/local/bin/kube-scheduler "$client" --leader-elect=false --secure-port 0
service kubelet /usr/local/bin/kubelet "$client" --config /etc/kubernetes/kubelet.yaml --hostname-override node --node-ip 192.0.2.1

# The pause image is the static catatonit.
mkdir tmp/pause
cp -L usr/bin/catatonit tmp/pause/pause
(
	cd tmp/pause
	tar -cf layer.tar pause
	cat >config.json <<-END
		{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/pause", "-P"]},
		"rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d' ' -f1)"]}}
	END
	echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:latest"], "Layers": ["layer.tar"]}]' >manifest.json
	tar -cf ../pause.tar layer.tar config.json manifest.json
)
mount -t proc proc proc
mount -t tmpfs tmpfs run
chroot . sh -eu <<'END'
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/tmp/import.toml
containerd --config /tmp/import.toml --log-level error &
for archive in pause image; do ctr --connect-timeout 1m --namespace k8s.io images import /tmp/$archive.tar >/dev/null; done
ctr --namespace k8s.io images tag "$(ctr --namespace k8s.io images list -q | grep ^localhost/pluto-supervisor:)" localhost/pluto-supervisor:next >/dev/null
kill $!
wait
rm -r /tmp/*
END
umount proc run
cd /
/sbin/mkfs.ext4 -q -O ^has_journal -d "$root" "$4.tmp" 3G >/dev/null
chmod 644 "$4.tmp"
rm -rf "$root"
mv "$4.tmp" "$4"
