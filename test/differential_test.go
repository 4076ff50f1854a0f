package test

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// These scenarios make random edits, and compare what comes of them with what bare Libreswan makes of the same files.

var (
	// Pluto numbers its connections, its states and their reqids as they come.
	serialPattern = regexp.MustCompile(`\$\d+|#\d+\b|reqid:? \d+|^\d{3} `)
	datePattern   = regexp.MustCompile(`\w{3} \d\d \d\d:\d\d:\d\d \d{4}`)
)

// listing is all that pluto says of its settings, connections and keys, but for what depends on the order or the time of events.
func (g *gateway) listing() (lines []string) {
	g.t.Helper()
	for line := range strings.Lines(g.whack("--status") + g.whack("--listpubkeys")) {
		line = strings.TrimSpace(datePattern.ReplaceAllString(serialPattern.ReplaceAllString(line, ""), ""))
		isOfAState := strings.HasPrefix(line, ":") || strings.Contains(line, " SAs: ") || strings.Contains(line, "State Information")
		namesOurFiles := strings.Contains(line, "configfile=") || strings.Contains(line, "dumpdir=") || strings.Contains(line, "rundir")
		if line != "" && !isOfAState && !namesOurFiles {
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	return lines
}

var subnetPattern = regexp.MustCompile(`[\d.]+/\d+`)

// subnetsIn gives the source and the destination of a selector or a policy, without its ports.
func subnetsIn(text string) string { return strings.Join(subnetPattern.FindAllString(text, 2), " to ") }

// calledSubnets are those of the connections with auto=start. One that had a trap before the edit keeps it until its tunnel is up,
// where a fresh pluto has none. That trap drops the same packets as the connection's guard.
func (d *draft) calledSubnets(shown status.Status) map[string]bool {
	called := map[string]bool{}
	for _, c := range shown.Connections {
		if d.settings[whack.Section(c.Name)]["auto"] != "start" {
			continue
		}
		for _, selector := range c.Selectors.Items() {
			called[subnetsIn(selector)] = true
		}
	}
	return called
}

// plutosPolicies leaves out the guards and their gaps, and the policies for the called subnets.
func (g *gateway) plutosPolicies(called map[string]bool) (policies []string) {
	g.t.Helper()
	for _, policy := range g.Kernel().Policies {
		if !strings.Contains(policy, "priority 429") && !called[subnetsIn(policy)] {
			policies = append(policies, serialPattern.ReplaceAllString(policy, ""))
		}
	}
	slices.Sort(policies)
	return policies
}

// A draft is a config as the random edits know it.
type draft struct {
	pair   pair
	random *rand.Rand
	// settings has each section's values by key. The sections are "setup", "%default", "base" and those of the files.
	settings map[string]map[string]string
	files    map[string]string
	networks []string
}

const draftSections = 5

func rawKey(seed byte) string {
	const exponent3 = "\x01\x03"
	return "0s" + base64.StdEncoding.EncodeToString(append([]byte(exponent3), bytes.Repeat([]byte{0x81 + 2*seed}, 256)...))
}

// choices has the values that a setting of a section may get. The empty one takes it out.
func (d *draft) choices(i int) map[string][]string {
	a, b := d.pair.a, d.pair.b
	return map[string][]string{
		"auto": {"", "add", "add", "ondemand", "ondemand", "start", "keep", "ignore"}, "also": {"", "base"},
		"esp": {"", "aes_gcm128", "aes256-sha2_256", "aes_gcm257"}, "pfs": {"", "no"}, "rekey": {"", "no"}, "encapsulation": {"", "yes"},
		"priority": {"", "1000"}, "mark": {"", "5/0xff"}, "failureshunt": {"", "drop"}, "leftprotoport": {"", "udp/6081"}, "connalias": {"", "all"},
		"right": {b.Addr.String(), "192.0.2.77", "%any"}, "rightid": {fmt.Sprint("@b", i), fmt.Sprint("@other", i)},
		"rightsubnet": {b.Subnet(i).String(), b.Subnet(i + draftSections).String(), b.Subnet(0).String()},
		"leftsubnets": {"", fmt.Sprintf("%v,%v", a.Subnet(i), a.Subnet(i+draftSections))}, "rightrsasigkey": {"", rawKey(1), rawKey(2)},
	}
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func (d *draft) set(section string, choices map[string][]string) {
	key := pick(d.random, slices.Sorted(maps.Keys(choices))...)
	d.settings[section][key] = pick(d.random, choices[key]...)
}

// edit makes one change.
func (d *draft) edit() {
	i := d.random.IntN(draftSections)
	name := fmt.Sprint("c", i)
	switch kind := d.random.IntN(14); {
	case kind == 0:
		d.set("setup", map[string][]string{"uniqueids": {"", "no"}, "ddos-mode": {"", "busy"}})
	case kind == 1:
		d.set("%default", map[string][]string{"ikelifetime": {"", "2h"}, "fragmentation": {"", "no"}})
	case kind == 2:
		d.set("base", map[string][]string{"salifetime": {"1h", "3h"}, "replay-window": {"", "64"}})
	case kind == 3:
		d.networks = append(d.networks, fmt.Sprintf("10.7.%d.0/24", d.random.IntN(4)))
		d.networks = slices.Compact(slices.Sorted(slices.Values(d.networks[d.random.IntN(2):])))
	case kind <= 5 || d.files[name] == "": // the last is not included
		d.files[name] = pick(d.random, "a.conf", "a.conf", "b.conf", "deeper/c", "a.conf.bak")
		d.settings[name]["auto"] = pick(d.random, d.choices(i)["auto"]...)
	default:
		d.set(name, d.choices(i))
	}
}

func (d *draft) lines(section string) (lines []string) {
	for _, key := range slices.Sorted(maps.Keys(d.settings[section])) {
		lines = append(lines, key+"="+d.settings[section][key])
	}
	return lines
}

func (d *draft) writeTo(g *gateway) {
	g.t.Helper()
	texts := map[string]string{"a.conf": "", "b.conf": "include /etc/ipsec.d/deeper/*\n", "deeper/c": "", "a.conf.bak": ""}
	for i := range draftSections {
		if name := fmt.Sprint("c", i); d.files[name] != "" {
			lines := d.lines(name)
			if d.settings[name]["leftsubnets"] != "" {
				lines = append(lines, "leftsubnet=")
			}
			texts[d.files[name]] += d.pair.apart(name, i, lines...)
		}
	}
	for file, text := range texts {
		g.Write("/etc/ipsec.d/"+file, "# edited\n"+text)
	}
	setup := strings.Replace(section("setup", d.lines("setup")...), "conn", "config", 1)
	group := section("block", "type=drop", "authby=never", fmt.Sprint("left=", g.Addr), "right=%group", "auto=ondemand")
	base := section("base", append([]string{"salifetime=1h"}, d.lines("base")...)...)
	g.Write("/etc/ipsec.conf", setup+section("%default", d.lines("%default")...)+base+group+"include /etc/ipsec.d/*.conf\n")
	g.Write("/etc/ipsec.d/policies/block", strings.Join(append([]string{"# networks"}, d.networks...), "\n")+"\n")
}

func (d *draft) clone() *draft {
	other := *d
	other.settings, other.files, other.networks = map[string]map[string]string{}, maps.Clone(d.files), slices.Clone(d.networks)
	for _, name := range []string{"setup", "%default", "base", "c0", "c1", "c2", "c3", "c4"} {
		other.settings[name] = map[string]string{}
		maps.Copy(other.settings[name], d.settings[name])
	}
	return &other
}

// startAfresh gives a bare pluto the files, on an empty kernel.
func (g *gateway) startAfresh() {
	g.t.Helper()
	if g.daemon != nil {
		g.daemon.Stop(syscall.SIGKILL)
	}
	g.Shell("rm -rf /run/pluto/*; ip xfrm policy flush; ip xfrm state flush")
	runner{}.start(g)
}

func TestAReloadEndsAsAStartWould(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, bare := newPair(t, v), alone(t, v)
		g, random := p.a, rand.New(rand.NewPCG(*seed, 0))
		applied := (&draft{pair: p, random: random, files: map[string]string{"c0": "a.conf", "c1": "b.conf"}}).clone()
		applied.writeTo(g)
		g.supervise()

		refusals := 0
		rounds := sized(25, 150)
		for round := range rounds {
			next := applied.clone()
			for range 1 + random.IntN(5) {
				next.edit()
			}
			next.writeTo(g)
			_, verdict := g.check()
			pid, reload := g.status().Pluto.Pid, g.Start("pluto-supervisor", "reload")
			if delay := random.IntN(600); delay < 200 {
				time.Sleep(time.Duration(delay) * time.Millisecond)
				if g.status().Pluto.Pid == pid {
					_ = syscall.Kill(pid, syscall.SIGKILL) // the reload may have replaced it just now
				}
			}
			result := reload.Wait()
			if result.Code != verdict {
				t.Fatalf("round %d: check exits with %d, and the reload has %+v", round, verdict, result)
			}
			if result.Code == 0 {
				applied = next
			} else {
				refusals++
				applied.writeTo(g)
			}

			applied.writeTo(bare)
			bare.startAfresh()
			lab.Eventually(t, func() error {
				shown := g.status()
				if shown.State == status.Backoff { // which so many kills make long
					g.Run("pluto-supervisor", "reload")
				}
				if !shown.Ready.OK {
					return errors.New(shown.Ready.Reason)
				}
				called := applied.calledSubnets(shown)
				if diff := cmp.Diff(slices.Concat(bare.listing(), bare.plutosPolicies(called)), slices.Concat(g.listing(), g.plutosPolicies(called))); diff != "" {
					return fmt.Errorf("round %d of seed %d, after\n%s\nbare (-) and supervised (+) differ over %v:\n%s", round, *seed, result.Output, applied.settings, diff)
				}
				return nil
			})
		}
		if refusals > rounds/2 {
			t.Errorf("%d of %d edits were refused, which shows too little", refusals, rounds)
		}
	})
}

func TestIncludesAndNamesAreThoseThatAddconnFinds(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g, random := p.a, rand.New(rand.NewPCG(*seed, 1))
		headings := []string{"conn c%d\n", "conn  \"c%d\" # why\n", "conn\tc%d.x-y_z\n", "conn c%d#1\n", "conn {c%d}\n"}
		for i, file := range strings.Fields("1.conf 2b.conf old.conf _a.conf .a.conf a.conf~ {a,b} [x d/a.conf d/.b.conf .d/a.conf e/1.conf") {
			_, lines, _ := strings.Cut(p.apart("c", i), "\n")
			g.Write("/etc/conns/"+file, fmt.Sprintf(headings[i%len(headings)], i)+lines)
		}
		g.Shell("ln -s e /etc/conns/link; mkdir -p /run/pluto")
		patterns := strings.Fields(`*.conf [0-9]*.conf [!0-9_]*.conf [[:digit:]]?.conf ?.conf .*.conf */*.conf */.?.conf .d/* {d,e}/*.conf {a,b}*
			{old,1}.conf [x \[x* link/../old.conf d//a.conf ./d/a.* *~ none/*`)
		g.Write(configPath, "# none\n")
		g.supervise()

		compared := 0
		for i := range sized(20, 100) {
			line := fmt.Sprintf(pick(random, "include /etc/conns/%s\n", "include\t/etc/conns/%s\n", "include ../conns/%s\n", "include ../../etc/conns/%s\n"), pick(random, patterns...))
			if i == 0 {
				line = "include /etc/conns/*.conf\ninclude /etc/conns/1.conf\n"
			}
			g.Write(configPath, line)
			// That is where pluto's own addconn runs.
			found := g.Shell("cd /run/pluto; " + addconnPath + " --config /etc/ipsec.conf --listall 2>/run/said")
			want := slices.Compact(slices.Sorted(strings.FieldsSeq(found))) // a file can be included twice
			result, code := g.tryReload()
			if said := g.Read("/run/said"); code != 0 && said != "" {
				continue
			}
			compared++
			have := slices.Sorted(maps.Keys(g.loaded()))
			if code != 0 || !slices.Equal(have, want) || len(result.Added)+result.Unchanged != len(want) {
				t.Errorf("for %q addconn finds %q, pluto has %q, and the reload says %+v", line, want, have, result)
			}
		}
		if compared < 10 {
			t.Errorf("only %d lines were without a fault, which shows too little", compared)
		}
	})
}
