#!/usr/bin/env bash
# Passes on what shows progress in the output of go test -v, and every failure whole.
# Then it repeats the first line of each message of the failed tests, so that the end of a long log names the cause.
set -euo pipefail

declare -A said
failed=()
test=-
while IFS= read -r line; do
	if [[ $line =~ ^===\ (RUN|PAUSE|CONT|NAME)\ *(.*) ]]; then
		test=${BASH_REMATCH[2]:--}
		continue
	fi
	printf '%s\n' "$line"
	if [[ $line =~ ^\ {4}[a-z_]+\.go:[0-9]+:\  ]]; then
		said[$test]+=${line:0:300}$'\n'
	elif [[ $line =~ ^\ *---\ FAIL:\ ([^ ]+) ]]; then
		failed+=("${BASH_REMATCH[1]}")
	fi
done
for test in "${failed[@]}"; do
	if [[ ${said[$test]:-} ]]; then
		printf '%s said:\n%s' "$test" "${said[$test]}"
	fi
done
