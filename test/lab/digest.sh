#!/usr/bin/env bash
# Passes on what shows progress in the output of go test -v, and every failure whole.
# Then it counts the scenarios of each pass, and repeats the first line of each message of the failed tests,
# so that the end of a long log names the cause.
set -euo pipefail

declare -A said
declare -A ran=([natively]=0 [guest]=0)
pass=guest
skipped=0
failed=()
test=-
while IFS= read -r line; do
	if [[ $line =~ ^===\ (RUN|PAUSE|CONT|NAME)\ *(.*) ]]; then
		test=${BASH_REMATCH[2]:--}
		continue
	fi
	printf '%s\n' "$line"
	case $line in
	'lab: running natively') pass=natively ;;
	'lab: booting the guest') pass=guest ;;
	'--- PASS: '* | '--- FAIL: '*) ran[$pass]=$((ran[$pass] + 1)) ;;
	'--- SKIP: '*) skipped=$((skipped + 1)) ;;
	esac
	if [[ $line =~ ^\ {4}[a-z_]+\.go:[0-9]+:\  ]]; then
		said[$test]+=${line:0:300}$'\n'
	elif [[ $line =~ ^\ *---\ FAIL:\ ([^ ]+) ]]; then
		failed+=("${BASH_REMATCH[1]}")
	fi
done
echo "lab: ${ran[natively]} scenarios ran natively and ${ran[guest]} in the guest; $skipped were skipped, each for the reason above"
for test in "${failed[@]}"; do
	if [[ ${said[$test]:-} ]]; then
		printf '%s said:\n%s' "$test" "${said[$test]}"
	fi
done
