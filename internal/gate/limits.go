package gate

import "time"

// The gate's limits.
const (
	// MaxClients is how many may be sending their request, and MaxWaiting how many may then wait for pluto or take their reply.
	MaxClients = 256
	MaxWaiting = 1024
	// MaxReply bounds what one client may leave unread, and MaxBuffered all clients together.
	// The first smallReply bytes of each are exempt from the second.
	MaxReply    = 32 << 20
	MaxBuffered = 128 << 20
	smallReply  = 64 << 10
	// wholeReply is how much of a reply is held back until its end, so that the request can be repeated if pluto dies over it.
	// A longer reply is passed on as it comes.
	wholeReply = MaxReply / 2
	// sendLimit is how long a client may take to send its request.
	sendLimit = 10 * time.Second

	// Descriptors is how many the gate needs for its full limits. A client that waits has one to pluto too,
	// and as many clients as are admitted may be there to hear their refusal.
	Descriptors = 2*MaxClients + 2*MaxWaiting
)

// places keep the clients within the descriptors that the gate may use. Each channel has a token for each place that is taken.
//
// A client gives up its first place as soon as its request is whole. So clients that wait for pluto, which may be for ever,
// never keep another from being heard.
type places struct {
	connected, admitted, waiting chan struct{}
}

func newPlaces(descriptors int) places {
	clients := min(MaxClients, max(1, descriptors/4))
	waiting := min(MaxWaiting, max(1, descriptors/2-clients))
	return places{connected: make(chan struct{}, 2*clients), admitted: make(chan struct{}, clients), waiting: make(chan struct{}, waiting)}
}

func (p places) empty() bool { return len(p.connected)+len(p.waiting) == 0 }

// A place is the tokens that one client has.
type place struct {
	all               places
	admitted, waiting bool
	tokens            []chan struct{}
}

// next blocks until there is room for another connection.
func (p places) next() *place {
	p.connected <- struct{}{}
	return &place{all: p, tokens: []chan struct{}{p.connected}}
}

func tryTake(tokens chan struct{}) bool {
	select {
	case tokens <- struct{}{}:
		return true
	default:
		return false
	}
}

// admit takes one of the places of the clients that will be served, if there is one.
func (p *place) admit() {
	if p.admitted = tryTake(p.all.admitted); p.admitted {
		p.tokens = append(p.tokens, p.all.admitted)
	}
}

// moveToWaiting reports whether the client has a place among those that wait.
func (p *place) moveToWaiting() bool {
	if !p.waiting && tryTake(p.all.waiting) {
		p.leave()
		p.waiting, p.tokens = true, []chan struct{}{p.all.waiting}
	}
	return p.waiting
}

func (p *place) leave() {
	for _, tokens := range p.tokens {
		<-tokens
	}
	p.tokens = nil
}

// handOver returns a place with the same tokens, which then outlive the client.
func (p *place) handOver() *place {
	successor := *p
	p.tokens = nil
	return &successor
}

// refusalWait is how long a client past the limit gets to send its request, without which it could not be told why it fails.
// In a crowd that is short, since others are queueing to be told the same.
func (p places) refusalWait() time.Duration {
	if refusing := len(p.connected) - len(p.admitted); 2*refusing > cap(p.admitted) {
		return 20 * time.Millisecond
	}
	return time.Second
}
