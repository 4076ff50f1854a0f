version: "2"
run:
  build-tags: [deploy, lockdown, selinux]
linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [containedctx, depguard, errorlint, exhaustive, misspell, nilerr, nolintlint, unconvert, unparam]
  settings:
    depguard:
      rules:
        one-reaper:
          files: ["!$test", "!**/test/**", "!**/packaging/**"]
          deny:
            - pkg: os/exec
              desc: only internal/proc may wait for children
    exhaustive:
      default-signifies-exhaustive: true
    misspell:
      ignore-rules: [superviso] # the kernel cuts process names to 15 bytes
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
