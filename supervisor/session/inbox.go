package session

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
)

// An Inbox takes the news for whichever session there is. Any goroutine may call it, and none ever waits.
type Inbox struct {
	// Retire asks whoever retires what was kept to look at the kernel.
	Retire wait.Nudge
	// Calm tells them that pluto has nothing in hand, and so needs no CPU left to it.
	Calm wait.Nudge
	// Orders is the one way in on which the caller waits: for a session whose pluto is ready.
	Orders chan Order

	poll wait.Nudge
	// saAdded has the peers of new SAs, as far as it has room.
	saAdded chan netip.Addr
	// hostChanges counts the changes of addresses and default routes. They are worth a poll only while watchingHost is set.
	hostChanges  atomic.Int64
	watchingHost atomic.Bool
	// scope has the policies whose changes are worth a poll.
	scope atomic.Pointer[whack.Scope]

	mu   sync.Mutex
	news converge.News
	// contact names a connection that the next pluto is to have with initial-contact=yes. Unlike news, that outlasts a start.
	contact atomic.Pointer[string]
}

// NewInbox makes an empty one.
func NewInbox() *Inbox {
	return &Inbox{
		Retire: wait.NewNudge(), Calm: wait.NewNudge(), Orders: make(chan Order),
		poll: wait.NewNudge(), saAdded: make(chan netip.Addr, 4*converge.WidestWindow),
	}
}

// reset comes before each pluto's start.
func (in *Inbox) reset() {
	in.hostChanges.Store(0)
	in.scope.Store(nil)
	in.takeNews()
}

// KernelChanged says that some SA has, or the policy with that selector.
func (in *Inbox) KernelChanged(policy xfrm.Selector) {
	if !in.scope.Load().Takes(policy) {
		return
	}
	in.Retire.Send()
	in.poll.Send()
}

// SAAdded says that there is a new SA towards that peer.
func (in *Inbox) SAAdded(peer netip.Addr) {
	select {
	case in.saAdded <- peer:
	default:
	}
}

// HostChanged says that the host's addresses or default routes may have.
func (in *Inbox) HostChanged() {
	in.hostChanges.Add(1)
	if in.watchingHost.Load() {
		in.poll.Send()
	}
}

// Ignored names kept tunnels whose peers go on using the old SAs although there are new ones, if there are any, and asks for a poll.
func (in *Inbox) Ignored(peerings []bridge.Peering) {
	in.tell(func(news *converge.News) { news.Ignored = append(news.Ignored, peerings...) })
}

func (in *Inbox) tell(add func(*converge.News)) {
	in.mu.Lock()
	defer in.mu.Unlock()
	add(&in.news)
	in.poll.Send()
}

func (in *Inbox) takeNews() (news converge.News) {
	in.mu.Lock()
	defer in.mu.Unlock()
	news, in.news = in.news, converge.News{}
	return news
}

// A logListener passes on what pluto's log tells.
type logListener struct {
	inbox  *Inbox
	store  state.Store
	report *report.Reporter
}

func (l logListener) Debugging() bool { return l.store.Ledger.HasSetting(whack.OptionDebug) }

func (l logListener) Failed(f whack.Failure) {
	l.report.NoteFailure(f)
	if f.IsRefusedByPeer() {
		l.inbox.tell(func(news *converge.News) {
			if news.Refused == nil {
				news.Refused = map[string]bool{}
			}
			news.Refused[f.Name] = true
		})
	}
	if f.NeedsStates() {
		l.inbox.poll.Send()
	}
}

func (l logListener) Established(e whack.Established) {
	l.store.Keeper.NoteEstablished(e)
	l.inbox.Retire.Send()
}

func (l logListener) Installing(name string) {
	l.store.Keeper.NoteInstalling(name)
	if name != "" {
		l.inbox.Retire.Send()
	}
}

func (l logListener) GivenUp(name string) {
	l.inbox.tell(func(news *converge.News) {
		if news.GivenUp == nil {
			news.GivenUp = map[string]time.Time{}
		}
		news.GivenUp[name] = time.Now()
	})
}
