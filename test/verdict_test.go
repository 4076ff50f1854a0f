package test

import (
	"debug/elf"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

func TestAPeerThatDropsPort4500KillsNobody(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			p := newPair(t, v).configure("start", "encapsulation=yes")
			p.b.Run("nft", "table inet fault { chain in { type filter hook input priority 0; udp dport 4500 drop; }; }")
			p.b.stock()
			r.start(p.a)
			pid := p.a.pluto()
			p.a.awaitLog(p.a.daemon, "sent IKE_AUTH request")
			// An exchange is named stuck after 10 s, and only then can it bring a restart.
			lab.Throughout(t, sized(16*time.Second, time.Minute), func() error {
				if r.supervised && connection(p.a.status(), "c").State == status.Stuck {
					return errors.New("the connection is taken for wedged")
				}
				return nil
			})
			p.a.wantSamePluto(pid)
			wantNoText(t, p.a.daemon.Output(), "established Child SA")
		})
	})
}

// deafResolvers gives the host two name servers that never answer, so that a lookup takes four times that many seconds.
func (g *gateway) deafResolvers(seconds int) {
	g.t.Helper()
	for _, server := range []string{"127.0.0.2:53", "127.0.0.3:53"} {
		lab.Must(g.t, g.Do(func() error {
			conn, err := net.ListenPacket("udp", server)
			if err == nil {
				g.t.Cleanup(func() { conn.Close() })
			}
			return err
		}))
	}
	g.Write("/etc/resolv.conf", fmt.Sprintf("nameserver 127.0.0.2\nnameserver 127.0.0.3\noptions timeout:%d attempts:2\n", seconds))
}

// In the long run the lookups together outlast the limit for any one piece of work.
func TestAResolverThatNeverAnswersKillsNobody(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			names, seconds := sized(1, 7), sized(2, 5)
			g := alone(t, v)
			config := ""
			for i := range names {
				config += section(fmt.Sprint("c", i), "left=192.0.2.1", fmt.Sprintf("right=branch%d.example.test", i), "rightid=@b", "authby=secret", "auto=start")
			}
			g.Write(configPath, config)
			r.start(g, "--probe-timeout", "3s")
			pid := g.pluto()
			g.deafResolvers(seconds)
			began, leastTime := time.Now(), time.Duration(names*4*seconds-1)*time.Second
			if *long {
				// Lookups that outlast pluto's period of a minute would follow each other for ever, and hold up the reply.
				endOutage := time.AfterFunc(leastTime, func() { _ = os.Remove(g.Path("/etc/resolv.conf")) })
				defer endOutage.Stop()
			}
			g.whack("--ddns") // as pluto does by itself each minute
			if took := time.Since(began); took < leastTime {
				t.Errorf("the lookups took only %v", took)
			}
			g.wantSamePluto(pid)
		})
	})
}

func TestAClientThatIsSlowAtAPromptKillsNobody(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			p := newPair(t, v).withXauth()
			p.b.stock()
			r.start(p.a, "--probe-timeout", "2s")
			pid := p.a.pluto()
			typing := func(pause time.Duration) string {
				return fmt.Sprintf("{ until [ -e /run/asked ]; do sleep 0.1; done; sleep %v; echo lab; } | %s --name c --initiate --xauthpass sesame", pause.Seconds(), whackPath)
			}
			client := p.a.Start("sh", "-c", typing(6*time.Second))
			p.b.awaitLog(p.b.daemon, "Sending Username/Password request")
			p.a.Write("/run/asked", "")
			wantText(t, client.Wait().Output, "prompt for Username", "IPsec SA established")
			if *long && r.supervised { // bare pluto would wait for ever
				p.a.whack("--name", "c", "--terminate")
				p.a.Start("sh", "-c", typing(time.Hour))
				lab.Within(t, whack.PromptLimit+time.Minute, func() error {
					if !strings.Contains(p.a.daemon.Output(), "no Username entered") {
						return errors.New("pluto still waits at the prompt")
					}
					return nil
				})
			}
			p.a.wantSamePluto(pid)
		})
	})
}

// Unlike a lookup, this wait has no end.
func TestAPlutoThatWaitsForEverIsReplaced(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise("--probe-timeout", "3s")
		silent, err := net.Dial(g.socketType(), g.api().Dir.PlutoSocket())
		lab.Must(t, err)
		defer silent.Close()
		r := lastRecovery(t, g.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts == 1 }))
		wantText(t, r.Detail, "showed no sign of work for 3s")
	})
}

func TestOurOwnLackOfDescriptorsKillsNobody(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.daemon = g.Start("sh", "-c", "ulimit -n 64; exec pluto-supervisor run --probe-timeout 2s")
		g.await("ready")
		pid := g.pluto()
		crowd := func() {
			for range 250 {
				g.dialGate()
			}
		}
		crowd()
		lab.Throughout(t, 5*time.Second, func() error { return g.probe("live") })
		g.wantSamePluto(pid)
		wantNoText(t, g.daemon.Output(), "too many open files")

		// Not even one is to be had.
		lab.Must(t, unix.Prlimit(g.daemon.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: 64}, nil))
		g.awaitLog(g.daemon, "pluto can't be probed")
		lab.Throughout(t, 5*time.Second, func() error { return syscall.Kill(pid, 0) })
		lab.Must(t, unix.Prlimit(g.daemon.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: 64}, nil))
		g.awaitStatus("all well", func(s status.Status) bool { return s.Ready.OK && len(s.Problems) == 0 })
		g.wantNoRestart()

		crowd()
		lab.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
		g.awaitStatus("a frozen pluto replaced in spite of the crowd", func(s status.Status) bool { return s.Restarts == 1 && s.Ready.OK })
	})
}

// wantWholeCore waits until the dump's file has all the segments that its header lists, and some memory in them.
func wantWholeCore(t *testing.T, path string) {
	t.Helper()
	lab.Eventually(t, func() error {
		core, err := elf.Open(path)
		if err != nil {
			return err
		}
		defer core.Close()
		last := core.Progs[len(core.Progs)-1]
		if info, err := os.Stat(path); err != nil || uint64(info.Size()) < max(last.Off+last.Filesz, 1<<20) {
			return fmt.Errorf("the dump is cut short of %d bytes", last.Off+last.Filesz)
		}
		return nil
	})
}

// Dumps go to a program that is slow to read them, as to systemd-coredump under load. That is the whole guest's setting,
// so nothing runs beside this.
func TestASlowCoreDumpIsACrash(t *testing.T) {
	longOnly(t)
	dir := t.TempDir()
	lab.Must(t, os.WriteFile(dir+"/collect", []byte("#!/bin/sh\ntouch "+dir+"/$1; sleep 5; cat >"+dir+"/$1\n"), 0o755))
	lab.SetGuestSysctl(t, "kernel/core_pattern", "|"+dir+"/collect %P")
	for _, v := range lab.Versions {
		t.Run(v.Name, func(t *testing.T) {
			besideBare(t, func(t *testing.T, r runner) {
				g := alone(t, v)
				g.setup("dumpdir=/var/tmp")
				r.start(g, "--probe-timeout", "2s")
				pid := g.pluto()
				lab.Must(t, syscall.Kill(pid, syscall.SIGSEGV))
				wantWholeCore(t, fmt.Sprint(dir, "/", pid))
				if !r.supervised {
					return
				}
				if last := lastRecovery(t, g.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts == 1 })); last.Cause != status.CauseCrash {
					t.Errorf("have %+v", last)
				}

				g.setup("uniqueids=yes")
				g.Run("pluto-supervisor", "restart")
				pid = g.pluto()
				g.strike(syscall.SIGSEGV)
				g.await("ready")
				if _, err := os.Stat(fmt.Sprint(dir, "/", pid)); err == nil || !strings.Contains(lastRecovery(t, g.status()).Detail, "SIGSEGV") {
					t.Errorf("a dump was made that nobody asked for, or the crash is recorded as %v", lastRecovery(t, g.status()))
				}
			})
		})
	}
}
