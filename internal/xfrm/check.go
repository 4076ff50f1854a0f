package xfrm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// CheckESP reports why the kernel would not take an ESP SA. It asks to update one that doesn't exist:
// the kernel builds the whole SA before it looks, so nothing is changed and yet all is tried.
func CheckESP() error {
	k, err := Open()
	if err != nil {
		return err
	}
	defer k.Close()
	const name, keyBytes, icvBits = "rfc4106(gcm(aes))", 20, 128
	algorithm := append([]byte(name), make([]byte, 64-len(name))...)
	algorithm = binary.NativeEndian.AppendUint32(algorithm, keyBytes*8)
	algorithm = binary.NativeEndian.AppendUint32(algorithm, icvBits)
	algorithm = append(algorithm, make([]byte, keyBytes)...)
	err = k.change(msgUpdSA, func() ([]byte, error) {
		id := wireID{Dst: toWire(netip.MustParseAddr("192.0.0.8")), SPI: big32(0x100), Proto: unix.IPPROTO_ESP} // RFC 7600's dummy address
		return join(wireSA{ID: id, Family: unix.AF_INET, Lifetime: Unlimited}, []netlink.Attribute{{Type: attrAEAD, Data: algorithm}})
	})
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return fmt.Errorf("the kernel refuses an ESP SA with AES-GCM: %w", err)
}
