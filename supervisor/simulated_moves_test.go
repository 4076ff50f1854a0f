package supervisor

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
	"pluto-supervisor/internal/xfrm"
)

// This file plays a history's moves.

// A simulation is one history in progress. The world's lock covers all its fields but the log.
type simulation struct {
	world   *plutotest.World
	build   *whacktest.Build
	dir     string
	log     journal
	failure string
	keepFor time.Duration
	// hasStateDir is set only for a history with a reboot, since each change to that directory waits for the disk.
	hasStateDir bool

	current *incarnation
	deaths  int
	// restarting counts the supervisors that are yet to follow a killed one.
	restarting sync.WaitGroup
	// steps counts those of pluto and the supervisor.
	steps int
	// fault comes after fuse more of them, if that is not zero.
	fuse          int
	fault         func()
	netlinkErrors int
	// lastFault is when something last kept the supervisor from its work.
	lastFault time.Time
	// suspended names the connection that is so, while it is.
	suspended string
	// lastDeclared is when a client last added a connection.
	lastDeclared time.Time
	// lastMove is when the last move began or ended.
	lastMove time.Time
	// guardsHindered is when something last kept it from putting a guard.
	guardsHindered time.Time
	// frozenAt is when a pluto last hung.
	frozenAt time.Time
	// eventsLost is set while the kernel's events overflow their socket.
	eventsLost bool
	// addressWasAway and unseen are for the stated limits.
	addressWasAway bool
	unseen         xfrm.Dump

	// intents are what the operator has asked for, by the test's own account.
	intents map[string]*asked
	// loaded has those whose present definition the supervisor has had the chance to see in pluto.
	loaded   map[string]bool
	remnants []remnant
	probes   []*probe
	// shadowing has the roles that a client has declared since the boot, be they deleted again or not.
	shadowing map[string]role
	// editedAt has the times at which each section was edited.
	editedAt map[string][]time.Time
}

func newSimulation(version libreswan.Version, dir string, h history) *simulation {
	w := plutotest.NewWorld(version, firstAddress, secondAddress, addressOfIPv6)
	s := &simulation{world: w, build: whacktest.Version(version), dir: dir, intents: map[string]*asked{}, lastFault: time.Now()}
	s.editedAt, s.loaded, s.keepFor = map[string][]time.Time{}, map[string]bool{}, 8*time.Hour
	s.shadowing = map[string]role{}
	if h.keepsBriefly {
		s.keepFor = 30 * time.Second
	}
	s.hasStateDir = slices.ContainsFunc(h.moves, func(m move) bool { return m.verb == reboot })
	for _, packet := range packets {
		if h.concerns(packet.Dst.Addr()) {
			s.probes = append(s.probes, &probe{packet: packet})
		}
	}
	w.Traffic, w.Absent[withoutIKE], w.Step = h.traffic, true, s.step
	w.RequestTime, w.NoNamespaces, w.Habits, w.Contacted = h.requestTime, h.noNamespaces, h.habits, s.forgiveContact
	for _, section := range h.sections {
		w.Config[cast[section.role].name] = cast[section.role].definition(section.variant)
	}
	s.takeConfig()
	s.placeForeignState()
	newest := uint32(0)
	w.Kernel.After = func() {
		// Pluto adds only the outbound SA, which has an even SPI in the model.
		event := xfrm.Event{}
		if sas := w.Kernel.SAs; len(sas) > 0 && sas[0].SPI > newest && sas[0].SPI%2 == 0 {
			newest, event = sas[0].SPI, xfrm.Event{Kind: xfrm.SAAdded, Dst: sas[0].Dst}
		}
		s.tellKernelEvent(event)
		s.checkPackets()
	}
	return s
}

func (s *simulation) tellKernelEvent(event xfrm.Event) {
	if s.eventsLost {
		event = xfrm.Event{Kind: xfrm.Lost}
	}
	if s.current != nil && !s.current.killed {
		s.current.supervisor.kernelEvent(event)
	}
}

func (s *simulation) note(format string, args ...any) {
	fmt.Fprintf(&s.log, "%s ------- %s\n", time.Now().Format("04:05.000"), fmt.Sprintf(format, args...))
}

func (s *simulation) locked(f func()) {
	s.world.Lock()
	defer s.world.Unlock()
	f()
}

func (s *simulation) step() {
	s.steps++
	if s.fuse > 0 {
		s.fuse--
		if s.fuse == 0 {
			s.lastFault = time.Now()
			s.fault()
		}
	}
}

func (s *simulation) run(h history) {
	first := filepath.Join(s.dir, "0")
	if err := os.Mkdir(first, 0o700); err != nil {
		s.fail("%v", err)
		return
	}
	s.startSupervisor(first)
	s.untilAnswered("the start", func(to *supervisor) error { return to.orders.awaitReady(context.Background()) })
	s.locked(s.noteLoaded)
	s.checkAMomentLater()
	s.awaitCalm()
	for _, m := range h.moves {
		s.note("%v", m)
		s.locked(func() { s.lastMove = time.Now() })
		s.play(m)
		s.locked(func() { s.lastMove = time.Now() })
		time.Sleep(m.pause)
		s.observe()
	}
	if h.standbyWins {
		s.endRivalry(cast[site])
	} else {
		s.endRivalry(cast[standby])
	}
	s.heal()
	s.checkAtRest()
	s.shutDown()
}

func (s *simulation) shutDown() {
	s.note("shutdown")
	s.locked(func() {
		s.forgiveAll()
		s.remnants, s.loaded = nil, map[string]bool{}
	})
	s.request(s.build.Whack("--shutdown"))
	in := s.awaitSupervisor()
	<-in.stopped
	s.checkAfterShutdown(in.err)
}

// awaitSupervisor returns the one that lives.
func (s *simulation) awaitSupervisor() (in *incarnation) {
	for killed := true; ; time.Sleep(50 * time.Millisecond) {
		s.locked(func() { in, killed = s.current, s.current.killed })
		if !killed {
			return in
		}
	}
}

// awaitCalm ends all faults, and returns once the supervisor has had the time to see where it stands.
func (s *simulation) awaitCalm() {
	s.locked(func() { s.fuse, s.netlinkErrors, s.world.Unreachable = 0, 0, 0 })
	for began := time.Now(); time.Since(began) < 2*time.Minute; time.Sleep(500 * time.Millisecond) {
		running := false
		s.locked(func() { running = s.world.Daemon.Running() })
		if running && s.awaitSupervisor().supervisor.shared.Board.Verdict("ready").OK {
			time.Sleep(settleTime)
			s.observe()
			return
		}
	}
	s.locked(func() { s.fail("pluto is not ready two minutes after the last fault") })
}

// untilAnswered repeats something, as a controller does, until a supervisor has seen it through.
func (s *simulation) untilAnswered(what string, try func(*supervisor) error) {
	for began := time.Now(); ; time.Sleep(time.Second) {
		in := s.awaitSupervisor()
		err, killed := try(in.supervisor), false
		s.locked(func() { killed = in.killed })
		if err == nil && !killed {
			return
		}
		s.note("%s has failed: %v", what, err)
		if time.Since(began) > 3*time.Minute {
			s.locked(func() { s.fail("%s keeps failing: %v", what, err) })
			return
		}
	}
}

// request sends bytes through the gate, and reports whether pluto has taken them.
func (s *simulation) request(data []byte, args ...string) (taken bool) {
	r, _ := s.build.Protocol.Parse(data) // the model refuses what it can't read
	s.untilAnswered(r.String(), func(to *supervisor) error {
		c := &client{args: append([]string{"client"}, args...)}
		err := to.gate.Answer(c, r)
		taken = whack.Reply(c.String()).Err() == nil
		return err
	})
	return taken
}

func (s *simulation) whack(options, name string) (taken bool) {
	return s.request(s.build.Whack("--name " + name + " " + options))
}

func (s *simulation) play(m move) {
	r := cast[m.role]
	switch m.verb {
	case declare, replace:
		s.declare(r, m)
	case addAgain:
		s.addAgain(r, m.variant)
	case deleteTrap:
		s.deleteTrap(r)
	case route, unroute, initiate, takeDown, remove:
		s.ask(r, m.verb)
	case listen:
		s.listen()
	case edit, restart:
		s.restart(r, m)
	case reloadEdit, reloadAmid:
		s.reload(r, m)
	case reloadFaulty:
		s.reloadFaulty(r, m)
	case reloadOrRevert:
		s.reloadOrRevert(r, m)
	case crashOverDraft:
		s.crashOverDraft(r, m)
	case cannotStart:
		s.crashAndFailToStart(r, m)
	case flush:
		s.flush(m.variant)
	case flushAmid:
		s.flushAmid(m)
	case demote:
		s.demote(r, m)
	case crashAndDial:
		s.crashAndDial(r)
	case open:
		s.open(r)
	case suspend:
		s.suspend(r, m)
	case renew:
		s.renew(r)
	case reboot:
		s.reboot(m.variant)
	default:
		s.locked(func() { s.happen(r, m) })
	}
}

func (s *simulation) listen() {
	s.locked(s.forgiveListen)
	s.request(s.build.Whack("--listen"))
}

// declare gives a connection a definition from outside the config.
func (s *simulation) declare(r role, m move) {
	d := r.definition(m.variant)
	d.Auto = ""
	if !d.Local.IsValid() {
		d.Local = firstAddress
	}
	byWhack := m.verb == declare && r.kind != plutotest.Group
	if byWhack {
		s.ask(r, remove)
	}
	s.locked(func() {
		// A tunnel that is still on its bridge is brought up for whichever definition fits it.
		before := s.intents[r.name]
		delete(s.loaded, r.name)
		s.change(r.name, &asked{role: r, definition: d, ofClient: true, mayBeUp: before != nil && (before.mayBeUp || before.meantUp())})
	})
	if byWhack {
		s.request(plutotest.Defining(s.build.Add(r.name), d))
	} else {
		s.request(plutotest.Defining(s.build.Addconn(r.name, libreswan.AutoAdd)[0], d), "--config", "/etc/other.conf")
	}
	s.noteReplaced(r)
	if r.kind == plutotest.Group { // whose file pluto reads when it listens
		s.listen()
	}
}

// addAgain is "ipsec add", "ipsec ondemand" or "ipsec start" for a section of the config, if it has fixed addresses.
func (s *simulation) addAgain(r role, variant int) {
	var d plutotest.Definition
	s.locked(func() { d = s.world.Config[r.name] })
	if !d.Local.IsValid() || r.kind == plutotest.Group {
		return
	}
	s.locked(func() {
		before := s.intents[r.name]
		mayBeUp := before != nil && (before.mayBeUp || before.meantUp())
		delete(s.loaded, r.name)
		s.change(r.name, &asked{role: r, definition: d, fromConfig: true, ofClient: true, addedAgain: true, mayBeUp: mayBeUp, undecided: true})
	})
	auto := libreswan.AutoAdd
	if r.kind == plutotest.Tunnel && s.world.Version.AtLeast(5, 4) { // earlier, these are an add and a request of their own
		auto = []libreswan.Auto{libreswan.AutoAdd, libreswan.AutoRoute, libreswan.AutoStart}[variant%3]
	}
	s.request(plutotest.Defining(s.build.Addconn(r.name, auto)[0], d), "--config", plutotest.ConfigPath)
	s.noteReplaced(r)
	s.locked(func() {
		after := s.intents[r.name]
		after.undecided = false
		switch auto {
		case libreswan.AutoRoute:
			after.route, after.routedAt = wished, time.Now()
		case libreswan.AutoStart:
			after.up, after.mayBeUp = wished, true
		case libreswan.AutoAdd:
		}
	})
}

// ask is a client's request for a connection. What ends an intent counts from when it is sent, and what begins one from its answer.
func (s *simulation) ask(r role, v verb) {
	if v == remove {
		s.remove(r)
		return
	}
	var before *asked
	s.locked(func() { before = s.intents[r.name] })
	if before == nil {
		return
	}
	after, meanwhile := *before, *before
	meanwhile.undecided = true
	isTemplate := r.kind == plutotest.Template || r.kind == plutotest.Pool
	switch {
	case v == route && !isTemplate:
		if !before.inForce() {
			s.locked(func() { s.intents[r.name] = &meanwhile })
		}
		if s.whack("--route", r.name) {
			after.route, after.routedAt = wished, time.Now()
		}
	case v == initiate && r.kind == plutotest.Tunnel:
		if before.fenced {
			meanwhile.fenced, after.fenced = false, false
			s.locked(func() { s.intents[r.name] = &meanwhile })
		}
		s.whack("--initiate --asynchronous", r.name)
		after.up, after.mayBeUp = wished, true
	case v == initiate && r.kind == plutotest.Template:
		s.request(s.build.Protocol.Request(whack.Initiate, r.name, r.peer).Bytes)
		after.up, after.mayBeUp = wished, true
	case v == takeDown:
		after.up, after.mayBeUp = refused, false
		s.locked(func() { s.change(r.name, &after) })
		s.whack("--terminate", r.name)
	case v == unroute && !isTemplate:
		s.locked(func() {
			s.forgive(r.name)
			s.intents[r.name] = &meanwhile
		})
		if s.whack("--unroute", r.name) {
			after.route = refused
			s.noteNoTrapLeft(r)
			if s.world.Version.Quirks().UnrouteTakesDown {
				after.up, after.mayBeUp = refused, false
			}
		}
	}
	s.locked(func() { s.intents[r.name] = &after })
}

// remove is a client's delete, which also opens what edits have left closed under that name.
func (s *simulation) remove(r role) {
	s.locked(func() {
		s.change(r.name, nil)
		s.openRemnants(r.name)
	})
	s.whack("--delete", r.name)
}

// noteReplaced comes after a client's add. A bridge from the last definition ends as after an edit.
func (s *simulation) noteReplaced(r role) {
	s.noteNoTrapLeft(r)
	s.locked(func() { s.editedAt[r.name], s.lastDeclared = append(s.editedAt[r.name], time.Now()), time.Now() })
}

// noteNoTrapLeft comes after a request that removes a trap which pluto had put by itself.
func (s *simulation) noteNoTrapLeft(r role) {
	s.locked(func() { delete(s.world.LeftRouted, r.name) })
}

// restart is an operator's, perhaps after an edit: a section gets another definition, or leaves the config.
func (s *simulation) restart(r role, m move) {
	if m.verb == edit {
		// What the edit takes away must have had its chance to be closed.
		s.awaitCalm()
	}
	s.locked(func() {
		if m.verb == edit {
			s.editSection(r, m.variant)
		}
		s.takeConfig()
		s.lastFault = time.Now()
	})
	s.untilAnswered("restart", func(to *supervisor) error { return to.orders.restart(context.Background()) })
	if m.verb == edit {
		s.locked(s.checkNoStrayPassthrough)
		s.locked(s.noteLoaded)
	}
}

// crashAndFailToStart keeps pluto from starting for long enough that clients are refused. Then it deletes a connection
// at some moment of the next start.
func (s *simulation) crashAndFailToStart(r role, m move) {
	s.awaitCalm()
	s.locked(func() {
		s.world.Broken, s.lastFault = true, time.Now()
		s.world.Daemon.Kill()
	})
	time.Sleep(40*time.Second - time.Millisecond)
	s.observe()
	s.locked(func() { s.world.Broken, s.lastFault = false, time.Now() })
	time.Sleep(time.Duration(m.variant) * 3 * time.Millisecond)
	s.ask(r, remove)
}

// happen is for the moves that nobody waits for.
func (s *simulation) happen(r role, m move) {
	w, daemon := s.world, s.world.Daemon
	switch m.verb {
	case toggleAddr:
		addr := r.local
		if !addr.IsValid() {
			addr = firstAddress
		}
		w.Addresses[addr], s.addressWasAway = !w.Addresses[addr], true
		s.hostChanged()
	case toggleRoute:
		if w.DefaultSource.IsValid() {
			w.DefaultSource = netip.Addr{}
		} else {
			w.DefaultSource = firstAddress
		}
		s.hostChanged()
	case togglePeer:
		w.Absent[r.peerAddr()] = !w.Absent[r.peerAddr()]
		s.forgiveOpportunistic()
	case restartPeer:
		s.forgivePeer(r.peerAddr())
		w.RestartPeer(r.peerAddr())
	case dial:
		s.allowUp(r.name)
		daemon.Dial(r.name, r.peerAddr())
	case send:
		s.sendTo(r, m.variant)
	case rekey:
		daemon.Rekey(r.name)
	case netlinkFails:
		s.fuse, s.fault = 1+m.variant, func() { s.netlinkErrors = 1 + m.variant%3*m.variant%7 }
		if m.variant%2 == 0 {
			daemon.Kill() // so that the errors fall in the bridging
		}
	case socketFails:
		w.Unreachable, s.lastFault = 1+m.variant%4, time.Now()
	case crash:
		s.arm(m.variant, func() {
			s.note("pluto crashes")
			w.Daemon.Kill()
		})
	case hang:
		s.arm(m.variant, func() {
			s.note("pluto hangs")
			w.Daemon.Frozen, s.frozenAt = true, time.Now()
		})
	case die:
		s.arm(m.variant, func() { s.current.kill() })
	default:
		panic(m.verb)
	}
}

// arm has a fault come at once, or that many steps later.
func (s *simulation) arm(steps int, fault func()) {
	s.fuse, s.fault = steps+1, fault
	if steps%3 == 0 {
		s.fuse = 1
		s.step()
	}
}

func (s *simulation) hostChanged() {
	s.forgiveOpportunistic()
	s.current.supervisor.shared.Inbox.HostChanged()
}

func (s *simulation) sendTo(r role, variant int) {
	in := s.intents[r.name]
	if in == nil {
		return
	}
	to := in.definition.RemoteSubnet.Addr().Next()
	if r.kind == plutotest.Group {
		to = []netip.Addr{r.peerAddr(), withoutIKE}[variant%2]
		s.forgiveOpportunistic()
	}
	for name, other := range s.intents {
		if other.definition.RemoteSubnet.Contains(to) {
			s.allowUp(name)
		}
	}
	s.world.Daemon.Acquire(packetTo(to))
}

// heal ends all that could keep an intent from being met, and gives the supervisor the time to meet them.
func (s *simulation) heal() {
	s.note("all is healed")
	s.locked(func() {
		w := s.world
		w.Addresses[firstAddress], w.Addresses[secondAddress], w.Addresses[addressOfIPv6], w.DefaultSource = true, true, true, firstAddress
		w.Absent = map[netip.Addr]bool{withoutIKE: true}
		s.hostChanged()
	})
	s.awaitCalm()
	for began := time.Now(); time.Since(began) < 15*time.Minute; time.Sleep(settleTime) {
		status := s.status()
		if status.Converged.OK && status.BridgedSAs == 0 {
			return
		}
		// The supervisor can't call the peers of a template again, so those that it is waiting for come by themselves.
		s.locked(func() {
			for _, r := range cast {
				if r.kind != plutotest.Tunnel && strings.Contains(status.Converged.Reason, `"`+r.name) && time.Since(began) > 10*time.Second {
					s.forgivePeer(r.peerAddr())
					s.allowUp(r.name)
					s.world.RestartPeer(r.peerAddr())
					s.world.Daemon.Dial(r.name, r.peerAddr())
				}
			}
		})
	}
}

func (s *simulation) status() status.Status {
	return s.awaitSupervisor().supervisor.shared.Board.Status()
}
