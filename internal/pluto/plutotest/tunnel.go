package plutotest

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

const (
	esp = 50
	// An exchange takes exchangeTime with a peer that answers. Without an answer it is repeated after retransmitTime.
	exchangeTime   = 20 * time.Millisecond
	retransmitTime = 4 * time.Second
	// supersededTime is how long an older Child SA stays beside a newer one.
	supersededTime = 20 * time.Second
)

// A tunnel is a connection's Child SAs with one peer, oldest first.
type tunnel struct {
	peer     netip.Addr
	selector xfrm.Selector
	reqid    uint32
	children []child
	// revives is set for the instance of a template that was initiated.
	revives bool
}

// A child has an IKE SA of its own, whose serial is one less.
type child struct {
	serial  int
	out, in xfrm.SAID
}

// An exchange is our attempt at a tunnel.
type exchange struct {
	serial int
	peer   netip.Addr
}

func (c *conn) tunnelAt(selector xfrm.Selector) *tunnel {
	for _, t := range c.tunnels {
		if t.selector == selector {
			return t
		}
	}
	return nil
}

// selectorWith is the traffic of the connection's tunnel with a peer.
func (c *conn) selectorWith(peer netip.Addr) xfrm.Selector {
	selector := c.Selector()
	if c.Kind == Pool {
		selector.Dst = netip.PrefixFrom(c.RemoteSubnet.Addr().Next(), 32)
	}
	if c.Kind == Group {
		selector.Dst = netip.PrefixFrom(peer, 32)
	}
	return selector
}

// negotiate begins an exchange, unless there is one or a tunnel. Without persist, it ends if the peer doesn't answer.
func (d *Daemon) negotiate(c *conn, peer netip.Addr, persist bool) {
	if c.tunnelAt(c.selectorWith(peer)) != nil || slices.ContainsFunc(c.exchanges, func(x *exchange) bool { return x.peer == peer }) {
		return
	}
	d.lastSerial++
	x := &exchange{d.lastSerial, peer}
	c.exchanges = append(c.exchanges, x)
	var try func()
	try = func() {
		reachable := !d.world.Absent[peer] && d.world.Addresses[c.Local] && d.mayEstablish(c)
		if !slices.Contains(c.exchanges, x) {
			return
		}
		if reachable && c.InitialContact {
			d.world.takeInitialContact(peer)
		} else if reachable && d.world.refuses(peer) {
			reachable = false
			line := fmt.Sprintf("%q #%d: IKE SA authentication request rejected by peer: AUTHENTICATION_FAILED", c.name, x.serial)
			d.log.Failed(whack.Failure{Name: c.name, Reason: whack.Authentication, Line: line, Time: time.Now()})
		}
		if !reachable && persist {
			d.later(retransmitTime, try)
			return
		}
		c.exchanges = slices.DeleteFunc(c.exchanges, func(other *exchange) bool { return other == x })
		if reachable {
			d.establish(c, peer, true).revives = persist
		} else if c.Kind == Group {
			d.passForAWhile(c.selectorWith(peer))
		}
	}
	d.later(exchangeTime, try)
}

func (d *Daemon) passForAWhile(selector xfrm.Selector) {
	d.bareShunts = append(d.bareShunts, selector)
	d.put(xfrm.Policy{Key: xfrm.Key{Selector: selector, Dir: xfrm.Out}, Lifetime: xfrm.Unlimited})
	d.later(ShuntLifetime, func() {
		if slices.Contains(d.bareShunts, selector) {
			d.forgetShunt(selector)
			d.remove(selector, xfrm.Out)
		}
	})
}

func (d *Daemon) forgetShunt(selector xfrm.Selector) {
	d.bareShunts = slices.DeleteFunc(d.bareShunts, func(other xfrm.Selector) bool { return other == selector })
}

// establish adds a Child SA, one kernel object at a time: the inbound SA and policies first.
func (d *Daemon) establish(c *conn, peer netip.Addr, initiator bool) *tunnel {
	w, selector := d.world, c.selectorWith(peer)
	t := c.tunnelAt(selector)
	if t == nil {
		t = &tunnel{peer: peer, selector: selector, reqid: c.reqid}
		if c.Kind != Tunnel {
			t.reqid = d.nextReqid()
		}
		c.tunnels = append(c.tunnels, t)
	}
	d.forgetShunt(selector)
	d.lastSerial, w.lastSPI = d.lastSerial+2, w.lastSPI+2
	fresh := child{d.lastSerial, xfrm.SAID{Dst: peer, SPI: w.lastSPI, Proto: esp}, xfrm.SAID{Dst: c.Local, SPI: w.lastSPI + 1, Proto: esp}}
	t.children = append(t.children, fresh)
	w.peerSAs = append(w.peerSAs, peerSA{name: c.name, peer: peer, selector: selector, out: fresh.out.SPI, in: fresh.in.SPI, since: time.Now().Add(d.answerTime), dialled: !initiator})
	install := func(id xfrm.SAID, src netip.Addr, keys ...xfrm.Key) {
		if d.step() {
			_ = w.Kernel.AddSA(xfrm.SA{SAID: id, Src: src, Reqid: t.reqid, Mode: 1, Lifetime: xfrm.Unlimited}) // the kernel refuses pluto nothing
		}
		template := xfrm.Template{Src: src, Dst: id.Dst, Proto: esp, Reqid: t.reqid, Mode: 1}
		for _, key := range keys {
			d.put(xfrm.Policy{Key: key, Priority: priority(selector), Templates: []xfrm.Template{template}, Lifetime: xfrm.Unlimited})
		}
	}
	keys := keysOf(selector)
	install(fresh.in, peer, keys[:2]...)
	install(fresh.out, c.Local, keys[2])
	if !d.Running() {
		w.halfInstalled[peer] = true
		return t
	}
	c.trapped, c.ousted = c.trapped && selector != c.Selector(), false
	w.peerSAs[len(w.peerSAs)-1].inUse = true
	if d.log != nil {
		d.log.Established(whack.Established{Name: c.name, Initiator: initiator, Out: fresh.out.SPI, In: fresh.in.SPI})
	}
	d.later(supersededTime, func() { d.dropOlder(c, t, fresh) })
	return t
}

// dropOlder ends what a Child SA has superseded. The peer also lets go of what it has from earlier plutos.
func (d *Daemon) dropOlder(c *conn, t *tunnel, newer child) {
	if !slices.Contains(t.children, newer) {
		return
	}
	if !d.world.Habits.KeepsOldChildren {
		d.world.peerSAs = slices.DeleteFunc(d.world.peerSAs, func(sa peerSA) bool { return sa.name == c.name && sa.peer == t.peer && sa.out < newer.out.SPI })
	}
	for t.children[0] != newer {
		d.deleteChild(t.children[0])
		t.children = t.children[1:]
	}
}

func (d *Daemon) deleteChild(old child) {
	d.world.abandon(old)
	for _, id := range []xfrm.SAID{old.out, old.in} {
		if d.step() {
			d.world.peerSAs = slices.DeleteFunc(d.world.peerSAs, func(sa peerSA) bool { return sa.out == old.out.SPI && !d.Silent })
			_ = d.world.Kernel.DeleteForPluto(id) // the kernel refuses pluto nothing
		}
	}
}

// end removes a tunnel, and tells its peer. The trap of a connection that is routed takes the place of its policy.
// Libreswan 4 counts a connection as routed from then on, whether or not anybody has asked for that.
func (d *Daemon) end(c *conn, t *tunnel) {
	c.tunnels = slices.DeleteFunc(c.tunnels, func(other *tunnel) bool { return other == t })
	if !d.five && c.Kind == Tunnel {
		c.route, d.world.LeftRouted[c.name] = true, true
	}
	d.settle(c)
	if displaced := d.rival(c, (*conn).isTrapped); displaced != nil {
		d.put(d.shuntOf(displaced)[0])
	} else if !c.trapped || t.selector != c.Selector() {
		d.remove(t.selector, xfrm.Out)
	}
	d.remove(xfrmtest.Reverse(t.selector), xfrm.In)
	d.remove(xfrmtest.Reverse(t.selector), xfrm.Forward)
	for _, old := range t.children {
		d.deleteChild(old)
	}
	t.children = nil
	if !d.Running() {
		d.world.halfInstalled[t.peer] = true
	}
}

// losePeer ends the tunnels with a peer, and revives those that are to be up.
func (d *Daemon) losePeer(peer netip.Addr) { d.replaceTunnels(peer, false) }

func (d *Daemon) replaceTunnels(peer netip.Addr, all bool) {
	for _, c := range d.sorted() {
		for _, t := range slices.Clone(c.tunnels) {
			if t.peer != peer || !d.Running() {
				continue
			}
			d.end(c, t)
			if revives := c.up || c.Kind == Template && t.revives; revives || all && c.Kind != Pool {
				d.negotiate(c, peer, revives)
			}
		}
	}
}

// Dial has a peer initiate, and reports whether that has made a tunnel. It may cross with pluto's own exchange.
func (d *Daemon) Dial(name string, peer netip.Addr) bool {
	reached := d.reach(name)
	if !d.Running() || reached == nil {
		return false
	}
	c := reached[len(reached)-1]
	if !c.oriented || c.isGroup() || c.Kind == Passthrough || d.world.Absent[peer] || !d.world.Addresses[c.Local] || !d.mayEstablish(c) {
		return false
	}
	d.establish(c, peer, false)
	return d.Running()
}

// DialFromAfar is Dial for a peer that gets our answer only after a while. Until then it lacks the SAs that pluto has installed.
func (d *Daemon) DialFromAfar(name string, peer netip.Addr, answerTime time.Duration) {
	d.answerTime = answerTime
	d.Dial(name, peer)
	d.answerTime = 0
}

// Rekey gives each of a connection's tunnels a new Child SA.
func (d *Daemon) Rekey(name string) {
	for _, c := range d.reach(name) {
		for _, t := range c.tunnels {
			if !d.world.Absent[t.peer] && d.world.Addresses[c.Local] {
				d.establish(c, t.peer, true)
			}
		}
	}
}

// Acquire acts as if a packet had met a trap.
func (d *Daemon) Acquire(packet xfrm.Selector) {
	var best *conn
	for _, c := range d.sorted() {
		if c.trapped && c.Selector().Contains(packet) && (best == nil || priority(c.Selector()) < priority(best.Selector())) {
			best = c
		}
	}
	switch {
	case best == nil || !d.Running():
	case best.Kind == Tunnel:
		d.negotiate(best, best.Peer, false)
	case best.Kind == Group:
		d.negotiate(best, packet.Dst.Addr(), false)
	}
}
