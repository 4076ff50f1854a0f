package xfrm

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// DisarmDebug starts the program again without NLDEBUG, if that is set. The netlink library reads
// the variable before main runs, and would then print every message, keys included.
func DisarmDebug() error {
	if os.Getenv("NLDEBUG") == "" {
		return nil
	}
	self, err := os.Executable()
	if err == nil {
		err = errors.Join(os.Unsetenv("NLDEBUG"), unix.Exec(self, os.Args, os.Environ()))
	}
	return fmt.Errorf("NLDEBUG would log keys, so unset it: %w", err)
}

// Kernel reads and changes the SAs and policies of our network namespace.
type Kernel struct {
	mu   sync.Mutex
	conn *netlink.Conn
	// listed is how many objects the last dump of each kind had, which spares the next one its growing.
	listed  map[netlink.HeaderType]int
	answers atomic.Uint64
}

func dial(groups uint32) (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_XFRM, &netlink.Config{Groups: groups, MessageBufferSize: 32 << 10})
	if err != nil {
		return nil, fmt.Errorf("opening XFRM, which needs CAP_NET_ADMIN and the xfrm_user module: %w", err)
	}
	return conn, nil
}

// Open connects to the kernel.
func Open() (*Kernel, error) {
	conn, err := dial(0)
	if err != nil {
		return nil, err
	}
	// This keeps a request's keys out of its error. It rules out the kernel's explanations (ExtendedAcknowledge):
	// the library can't read a capped error that has one, and loses the errno.
	_ = conn.SetOption(netlink.CapAcknowledge, true)
	return &Kernel{conn: conn, listed: map[netlink.HeaderType]int{}}, nil
}

// TakeTurn keeps our other processes in this network namespace from changing SAs' limits until done is called: an update
// replaces all of them, and would undo one that came after its dump. The lock is an abstract socket's name, since those
// processes share no file. Anybody could take that, so the wait has an end, and taken says how it went.
func (*Kernel) TakeTurn() (done func(), taken bool) {
	// The other may be bridging thousands of tunnels, and needs the CPU for that, so the tries thin out.
	for began := time.Now(); time.Since(began) < 5*time.Second; time.Sleep(2*time.Millisecond + time.Since(began)/10) {
		lock, err := net.ListenPacket("unixgram", "@pluto-supervisor/limits")
		if err == nil {
			return func() { lock.Close() }, true
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			return func() {}, true // nobody has a lock that can't be made
		}
	}
	return func() {}, false
}

// Answers counts the messages that the kernel has answered with. It never waits.
func (k *Kernel) Answers() uint64 { return k.answers.Load() }

// Close releases the connection.
func (k *Kernel) Close() error { return k.conn.Close() }

func (k *Kernel) execute(kind netlink.HeaderType, flags netlink.HeaderFlags, data []byte) ([]netlink.Message, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	defer k.answers.Add(1)
	return k.conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
}

func (k *Kernel) change(kind netlink.HeaderType, marshal func() ([]byte, error)) error {
	data, err := marshal()
	if err == nil {
		_, err = k.execute(kind, netlink.Acknowledge, data)
	}
	clear(data)
	return err
}

// list dumps one kind of object, and wipes each message once it is parsed.
func list[T SA | Policy | savedSA](k *Kernel, kind netlink.HeaderType, parse func([]byte) (T, bool, error)) ([]T, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	_, err := k.conn.Send(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | netlink.Dump}})
	if err != nil {
		return nil, err
	}
	all := make([]T, 0, k.listed[kind]+k.listed[kind]/8)
	for message, receiveErr := range k.conn.ReceiveIter() {
		if receiveErr != nil {
			return nil, receiveErr
		}
		k.answers.Add(1)
		item, wanted, parseErr := parse(message.Data)
		clear(message.Data)
		if err = errors.Join(err, parseErr); wanted {
			all = append(all, item)
		}
	}
	k.listed[kind] = len(all)
	return all, err
}

// Dump reads all policies and then all SAs. Pluto installs them in the opposite order,
// so a tunnel policy in the dump has its SAs there too.
func (k *Kernel) Dump() (Dump, error) {
	policies, err := list(k, msgGetPolicy, parsePolicy)
	if err != nil {
		return Dump{}, fmt.Errorf("listing policies: %w", err)
	}
	sas, err := list(k, msgGetSA, parseSA)
	if err != nil {
		return Dump{}, fmt.Errorf("listing SAs: %w", err)
	}
	return Dump{SAs: sas, Policies: policies}, nil
}

// Put adds a policy, or replaces the one with its key.
func (k *Kernel) Put(p Policy) error {
	if err := k.change(msgUpdPolicy, p.marshal); err != nil {
		return fmt.Errorf("putting policy %v: %w", p.Key, err)
	}
	return nil
}

// DeletePolicy removes a policy, if it is there.
func (k *Kernel) DeletePolicy(key Key) error {
	present, err := k.getPolicy(key)
	if err == nil {
		_, err = k.deletePolicy(present)
	}
	return deletionError(key, err)
}

func (k *Kernel) getPolicy(key Key) (Policy, error) {
	request, err := key.marshal()
	if err != nil {
		return Policy{}, err
	}
	replies, err := k.execute(msgGetPolicy, 0, request)
	if err != nil || len(replies) == 0 {
		return Policy{}, cmp.Or[error](err, unix.ENOENT)
	}
	present, _, err := parsePolicy(replies[0].Data)
	return present, err
}

// deletePolicy removes a policy that the kernel has listed, or the one that has replaced it, and returns the acknowledgement's header.
//
// It goes by the index. After each delete by selector the kernel walks over all policies for subnets, to tidy its search tree.
// With thousands of those, that takes many times as long as asking for the index.
func (k *Kernel) deletePolicy(p Policy) (netlink.Header, error) {
	request, err := join(wirePolicyID{Selector: p.wire(), Index: p.Index, Dir: uint8(p.Dir)}, p.attributes())
	if err != nil {
		return netlink.Header{}, err
	}
	acks, err := k.execute(msgDelPolicy, netlink.Acknowledge, request)
	if err != nil || len(acks) == 0 {
		return netlink.Header{}, cmp.Or[error](err, unix.ENOENT)
	}
	return acks[0].Header, nil
}

func deletionError(key Key, err error) error {
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("deleting policy %v: %w", key, err)
}

// DeleteSA removes an SA, if it is there.
func (k *Kernel) DeleteSA(id SAID) error {
	if err := k.change(msgDelSA, id.marshal); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("deleting SA %v: %w", id, err)
	}
	return nil
}

// getSA returns the kernel's message for one SA. That has its keys, so the caller clears it.
func (k *Kernel) getSA(id SAID) ([]byte, error) {
	request, err := id.marshal()
	if err != nil {
		return nil, err
	}
	replies, err := k.execute(msgGetSA, 0, request)
	if err != nil || len(replies) == 0 {
		return nil, errors.Join(err, unix.ESRCH)
	}
	return replies[0].Data, nil
}
