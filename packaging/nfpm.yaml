name: pluto-supervisor
arch: ${GOARCH}
version: ${VERSION}
version_schema: none
section: net
maintainer: The pluto-supervisor maintainers
license: Apache-2.0
description: |
  Supervisor for Libreswan's IKE daemon
  A crash, hang, restart or upgrade of pluto costs the traffic no more than a rekey.
depends: [libreswan]
rpm:
  buildhost: reproducible
scripts:
  postinstall: packaging/scripts/postinstall
  preremove: packaging/scripts/preremove
  postremove: packaging/scripts/postremove
contents:
  - {src: "${BINARY}", expand: true, dst: /usr/bin/pluto-supervisor, file_info: {mode: 0755}}
  - {src: packaging/systemd/0-pluto-supervisor.conf, dst: /usr/lib/systemd/system/ipsec.service.d/0-pluto-supervisor.conf, file_info: &plain {mode: 0644}}
  - {src: packaging/systemd/pluto-supervisor-hold.service, dst: /usr/lib/systemd/system/pluto-supervisor-hold.service, file_info: *plain}
  - {src: packaging/systemd/pluto-supervisor-cleanup.service, dst: /usr/lib/systemd/system/pluto-supervisor-cleanup.service, file_info: *plain}
  - {src: packaging/systemd/pluto-supervisor-guard.service, dst: /usr/lib/systemd/system/pluto-supervisor-guard.service, file_info: *plain}
  - {src: packaging/pluto-supervisor.8, dst: /usr/share/man/man8/pluto-supervisor.8, file_info: *plain}
  - {src: packaging/completions/bash, dst: /usr/share/bash-completion/completions/pluto-supervisor, file_info: *plain}
  - {src: packaging/completions/zsh, dst: /usr/share/zsh/vendor-completions/_pluto-supervisor, file_info: *plain, packager: deb}
  - {src: packaging/completions/zsh, dst: /usr/share/zsh/site-functions/_pluto-supervisor, file_info: *plain, packager: rpm}
  - {src: packaging/completions/fish, dst: /usr/share/fish/vendor_completions.d/pluto-supervisor.fish, file_info: *plain}
  - {src: packaging/prometheus/alerts.yml, dst: /usr/share/pluto-supervisor/alerts.yml, file_info: *plain}
  - {src: packaging/grafana/dashboard.json, dst: /usr/share/pluto-supervisor/dashboard.json, file_info: *plain}
  - {src: packaging/selinux/pluto-supervisor.cil, dst: /usr/share/selinux/packages/pluto-supervisor.cil, file_info: *plain}
  - {src: LICENSE, dst: /usr/share/doc/pluto-supervisor/copyright, file_info: *plain}
  - {src: README.md, dst: /usr/share/doc/pluto-supervisor/README.md, file_info: *plain}
  - {src: CHANGELOG.md, dst: /usr/share/doc/pluto-supervisor/CHANGELOG.md, file_info: *plain}
  - {src: docs/*.md, dst: /usr/share/doc/pluto-supervisor/docs/, file_info: *plain}
