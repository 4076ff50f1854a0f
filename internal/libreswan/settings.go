package libreswan

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// Settings are a section's lines of KEY=VALUE, sorted by key, without comments, and with those of also= and %default among them.
// The ledger stores them.
type Settings string

// A Difference is a setting that an edit has changed. An empty value is for one that is not set.
type Difference struct{ Key, Old, New string }

func (s Settings) values() map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(string(s)) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		if earlier, repeated := values[key]; repeated {
			value = earlier + ", " + value
		}
		values[key] = value
	}
	return values
}

// Auto is what their auto= asks for, for a section that addconn can't be asked about. It is empty for one that is not routed or started.
func (s Settings) Auto() Auto {
	switch strings.ToLower(s.values()["auto"]) {
	case "route", "ondemand":
		return AutoRoute
	case "start", "up":
		return AutoStart
	}
	return ""
}

// Differences lists what an edit has changed, by key.
func (s Settings) Differences(edited Settings) (differences []Difference) {
	before, after := s.values(), edited.values()
	keys := slices.AppendSeq(slices.Collect(maps.Keys(before)), maps.Keys(after))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		if before[key] != after[key] {
			differences = append(differences, Difference{key, before[key], after[key]})
		}
	}
	return differences
}

// IsGroup reports whether the section is that of a policy group.
func (s Settings) IsGroup() bool {
	values := s.values()
	ends := values["left"] + " " + values["right"]
	return strings.Contains(ends, "%group") || strings.Contains(ends, "%opportunisticgroup")
}

// Resembles reports whether two sections are between the same hosts or the same subnets, as they are written.
func (s Settings) Resembles(other Settings) bool {
	ours, theirs := s.values(), other.values()
	same := func(keys ...string) bool {
		isSet := slices.ContainsFunc(keys, func(key string) bool { return ours[key] != "" })
		return isSet && !slices.ContainsFunc(keys, func(key string) bool { return ours[key] != theirs[key] })
	}
	return same("left", "right") || same("leftsubnet", "leftsubnets", "rightsubnet", "rightsubnets")
}

// AddressPool is the ranges that the section leases from, as they are written.
func (s Settings) AddressPool() string {
	if !strings.Contains(string(s), "addresspool=") {
		return "" // which spares most sections the work
	}
	values := s.values()
	return strings.Trim(values["leftaddresspool"]+values["rightaddresspool"], `"{} `)
}

// AvoidsTheShell reports whether pluto may run the section's updown script by itself, as it can from 5.3 on.
func (s Settings) AvoidsTheShell() bool { return strings.Contains(string(s), "updown-config=") }

// Keys names the public keys that a section gives pluto: each certificate by its nickname, and each raw key by the identity that it is for.
func (s Settings) Keys() (keys []string) {
	if !strings.Contains(string(s), "key=") && !strings.Contains(string(s), "cert=") {
		return nil // which spares most sections the work
	}
	values := s.values()
	for _, end := range []string{"left", "right"} {
		if nickname := values[end+"cert"]; nickname != "" {
			keys = append(keys, "the certificate "+nickname)
		}
		if raw := values[end+"rsasigkey"] + values[end+"ecdsakey"] + values[end+"pubkey"]; raw != "" && !strings.HasPrefix(raw, "%") {
			keys = append(keys, "the public key of "+cmp.Or(values[end+"id"], values[end]))
		}
	}
	return keys
}
