PREFIX  ?= /usr/local
DESTDIR ?=
RELEASE := $(shell sed -n 's/^appVersion: //p' packaging/helm/pluto-supervisor/Chart.yaml)
VERSION ?= $(RELEASE)+git$(shell git log -1 --format=%ct 2>/dev/null)
COMMIT  ?= $(shell git rev-parse --short=12 HEAD 2>/dev/null)
export SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || echo 0)

LINT_VERSION := v2.15.0
CACHE := $(or $(LAB_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pluto-supervisor)
LINT  := $(CACHE)/golangci-lint-$(LINT_VERSION)/golangci-lint
BUILD := CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w -X main.version=$(VERSION) -X main.builtFrom=$(COMMIT)'
SUDO  := $(if $(filter 0,$(shell id -u)),,sudo)
UNITS  = $(filter-out pluto-supervisor/test,$(shell go list ./...))
# Most scenarios spend much of their time waiting, so more of them run at once than the guest has cores.
LAB   := cd test && go test -count=1 -parallel 4
QUIET := bash lab/digest.sh

SHELL := bash
.SHELLFLAGS := -o pipefail -ec

# $(call need,PROGRAM,PACKAGE) installs a Debian package if its program is missing.
need = command -v $(1) >/dev/null || { echo "installing $(2)"; $(SUDO) apt-get -qq update || true; \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends $(2); }

.PHONY: build install demo test guest lint unit simulate lab test-long test-race test-deploy test-central recordings soak bench bench-native bench-guest plot fuzz dist image clean

BIN := bin
build:
	$(BUILD) -o '$(BIN)/pluto-supervisor' ./cmd/pluto-supervisor

# The drop-in goes below share/: it takes over ipsec.service only once it is linked into place.
# Its former name, pluto-supervisor.conf, sorted after override.conf. A link of that name in the usual place is renamed, and any other goes on working.
install: build
	install -D bin/pluto-supervisor '$(DESTDIR)$(PREFIX)/bin/pluto-supervisor'
	install -Dm644 packaging/pluto-supervisor.8 '$(DESTDIR)$(PREFIX)/share/man/man8/pluto-supervisor.8'
	install -Dm644 packaging/completions/bash '$(DESTDIR)$(PREFIX)/share/bash-completion/completions/pluto-supervisor'
	install -Dm644 packaging/completions/zsh '$(DESTDIR)$(PREFIX)/share/zsh/site-functions/_pluto-supervisor'
	install -Dm644 packaging/completions/fish '$(DESTDIR)$(PREFIX)/share/fish/vendor_completions.d/pluto-supervisor.fish'
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/pluto-supervisor' packaging/prometheus/alerts.yml packaging/grafana/dashboard.json
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/doc/pluto-supervisor' README.md CHANGELOG.md
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/doc/pluto-supervisor/docs' docs/*.md
	sed 's|/usr/bin/pluto-supervisor|$(PREFIX)/bin/pluto-supervisor|' packaging/selinux/pluto-supervisor.cil \
		>'$(DESTDIR)$(PREFIX)/share/pluto-supervisor/pluto-supervisor.cil'
	sed 's|/usr/bin/pluto-supervisor|$(PREFIX)/bin/pluto-supervisor|' packaging/systemd/0-pluto-supervisor.conf \
		>'$(DESTDIR)$(PREFIX)/share/pluto-supervisor/0-pluto-supervisor.conf'
	ln -sf 0-pluto-supervisor.conf '$(DESTDIR)$(PREFIX)/share/pluto-supervisor/pluto-supervisor.conf'
	cd '$(DESTDIR)/etc/systemd/system/ipsec.service.d' 2>/dev/null || exit 0; \
		if [ "$$(readlink pluto-supervisor.conf)" = '$(PREFIX)/share/pluto-supervisor/pluto-supervisor.conf' ]; then \
		ln -sf '$(PREFIX)/share/pluto-supervisor/0-pluto-supervisor.conf' . && rm pluto-supervisor.conf; \
		echo 'The link to the drop-in is now 0-pluto-supervisor.conf: run "systemctl daemon-reload", and then "pluto-supervisor doctor"'; fi
	install -d '$(DESTDIR)$(PREFIX)/lib/systemd/system'
	for unit in packaging/systemd/*.service; do \
		sed 's|/usr/bin/pluto-supervisor|$(PREFIX)/bin/pluto-supervisor|' $$unit >'$(DESTDIR)$(PREFIX)/lib/systemd/system/'$${unit##*/}; done

demo:
	@$(LAB) -timeout 30m -run '^TestDemo$$'

# On a fresh machine, the linter is compiled while the guest is built.
test:
	@[ -e '$(LINT)' ] || $(MAKE) --no-print-directory -j2 '$(LINT)' guest
	@$(MAKE) --no-print-directory lint unit lab

guest:
	$(LAB) -run '^$$'

$(LINT):
	@echo "installing golangci-lint $(LINT_VERSION)"
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

lint: $(LINT)
	$(LINT) run ./...
	cd packaging/tools && $(LINT) run ./...

unit:
	@$(call need,gcc,gcc libc6-dev)
	RAPID_SEED=$(SEED) go test -race $(UNITS)
	cd packaging/tools && go test ./...

# The histories' files go to memory, since most of their time would otherwise go to the disk.
HISTORIES ?= 100000
simulate:
	TMPDIR=/dev/shm go test -count=1 -timeout 0 ./supervisor -run '^TestSimulation$$' -histories $(HISTORIES) -seed $(SEED)

lab:
	$(LAB) -timeout 75m -v -short -split -skip '^TestDemo$$' | $(QUIET)

OUTAGES := StaysAway|NewContainer|RealNAT|Liveness|AbsentPeer|BothEnds
test-long:
	$(LAB) -timeout 2h -v -long -split -skip '$(OUTAGES)' | $(QUIET)
	$(LAB) -timeout 2h -v -long -run '$(OUTAGES)' -parallel 12 -patience 5m | $(QUIET)
	$(LAB) -timeout 1h -v -native -run BeyondTheLimit -parallel 1 -patience 5m | $(QUIET)
	$(LAB) -v -tags lockdown -run Lockdown | $(QUIET)

# The detector makes the supervisor several times slower, so fewer scenarios run at once.
test-race:
	@$(call need,gcc,gcc libc6-dev)
	$(LAB) -timeout 3h -v -race-supervisor -split -parallel 3 -patience 5m -skip '^TestDemo$$' | $(QUIET)

KUBERNETES_VERSION := 1.34
KUBERNETES := $(CACHE)/kubernetes-$(KUBERNETES_VERSION)/bin
$(KUBERNETES)/helm:
	@command -v micromamba >/dev/null || { echo "micromamba is missing: install it, since it fetches Kubernetes and Helm from conda-forge" >&2; exit 1; }
	micromamba create -q -y -p '$(dir $(KUBERNETES))' -c conda-forge kubernetes-{node,server,client}=$(KUBERNETES_VERSION) kubernetes-helm=4

# The cluster takes both of the guest's cores, so it gets a guest to itself.
test-deploy: export PATH := $(KUBERNETES):$(PATH)
test-deploy: $(KUBERNETES)/helm
	cd packaging/tools && go test -count=1 -tags deploy ./...
	$(LAB) -timeout 1h -v -tags deploy -run '^TestKubernetes' -patience 5m | $(QUIET)
	$(LAB) -timeout 2h -v -tags deploy -run '^TestDeploy' -parallel 2 -patience 5m | $(QUIET)
	$(LAB) -timeout 1h -v -tags selinux -run SELinux -patience 5m | $(QUIET)

# The scenarios on which each promise rests, for another kernel or another build of Libreswan.
CENTRAL := CrashCostsNoMore|FourTunnels|ForeignStateIsNever|FrozenPluto|ContainerStaysAway|StraySIGTERM|RestoreWhenTheListener|ReloadAdds|InterfaceConnection
test-central:
	$(LAB) -timeout 1h -v -run '$(CENTRAL)' | $(QUIET)

FAULTS ?= 500
SEED   ?= 1
# Writes the test data of each build anew: Debian's two, and those that LAB_LIBRESWAN names.
recordings:
	rm -rf build/lab/recordings
	$(LAB) -v -run '^TestRecordWhatEachBuildSays$$' | $(QUIET)
	cp -r build/lab/recordings/. internal/whack/whacktest/testdata/

soak:
	$(LAB) -timeout 6h -v -long -run '^TestSoak$$' -patience 5m -faults $(FAULTS) -seed $(SEED) | $(QUIET)

# Each half writes the rows of its table in docs/measurements.md to build/lab/. BENCH picks benchmarks by the rest of their name.
BENCH ?=
BENCHMARK := $(LAB) -timeout 6h -run '^$$' -benchtime 1x -patience 20m
bench: bench-native bench-guest

bench-native:
	rm -f build/lab/native.md
	$(BENCHMARK) -bench '^BenchmarkNative$(BENCH)' -native

bench-guest:
	$(BENCHMARK) -bench '^BenchmarkGuest$(BENCH)'

plot:
	@$(call need,gnuplot,gnuplot-nox)
	if [ -e build/lab/crash-supervised.csv ]; then cp build/lab/crash-{stock,supervised}.csv docs/plot/; fi
	cd docs/plot && gnuplot crash.gnuplot

# By default Go shrinks each new input for up to a minute, which would leave a short run no time to fuzz.
FUZZTIME ?= 30s
fuzz:
	for package in $(UNITS); do for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz' || true); do \
		go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 20x $$package; done; done

DIST   ?= dist
ARCHES ?= amd64 arm64
dist:
	rm -rf '$(DIST)' && mkdir -p '$(DIST)'
	go build -C packaging/tools -o ../../build/nfpm github.com/goreleaser/nfpm/v2/cmd/nfpm
	for arch in $(ARCHES); do \
		export GOARCH=$$arch VERSION='$(VERSION)' BINARY='$(DIST)'/pluto-supervisor-linux-$$arch; \
		$(BUILD) -o "$$BINARY" ./cmd/pluto-supervisor; \
		for format in deb rpm; do build/nfpm package --config packaging/nfpm.yaml --packager $$format --target '$(DIST)'; done; \
	done
	tar -C packaging --sort=name --mtime=@$(SOURCE_DATE_EPOCH) --owner=0 --group=0 --numeric-owner --mode=go=rX,u+rw -c \
		pluto-supervisor.8 completions selinux systemd | gzip -n >'$(DIST)/pluto-supervisor-support.tar.gz'
	cd '$(DIST)' && sha256sum -- * >SHA256SUMS

IMAGE ?= build/pluto-supervisor-image.tar
image: build
	@$(call need,mmdebstrap,mmdebstrap debian-archive-keyring)
	mkdir -p build
	apt-config dump Acquire::Check-Valid-Until Acquire::Check-Date Acquire::http Acquire::https >build/apt.conf
	mmdebstrap --variant=essential --include=libreswan,nftables,mawk,openssl --aptopt=build/apt.conf \
		--dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
		--customize-hook='upload bin/pluto-supervisor /usr/bin/pluto-supervisor' \
		--customize-hook='cd "$$1" && chmod 755 usr/bin/pluto-supervisor && rm -f var/lib/ipsec/nss/* etc/apt/apt.conf.d/99mmdebstrap' \
		trixie build/rootfs.tar
	go run -C packaging/tools ./image '$(abspath build/rootfs.tar)' '$(abspath $(IMAGE))' '$(VERSION)'
	rm build/rootfs.tar build/apt.conf

clean:
	rm -rf bin build dist
