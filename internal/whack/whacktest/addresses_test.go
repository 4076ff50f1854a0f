package whacktest

import (
	"encoding/binary"
	"testing"
)

// Whack sends the address of its list of impairments, which is another in each run. No byte of it may pass for their count.
func TestAClientsAddressIsNoCount(t *testing.T) {
	const command, count = "whack --impair none --impair none --impair none", 3
	tried := 0
	for _, b := range Builds() {
		sample := b.tape.Sent[command][0][0]
		for word := 0; word+8 <= len(sample); word += 8 {
			if isAddress := binary.LittleEndian.Uint64(sample[word:])>>44 == 5; !isAddress {
				continue
			}
			// The lowest byte is aligned, and the highest ones are those of the heap.
			for at := word + 1; at < word+5; at++ {
				recorded := sample[at]
				sample[at] = count
				protocol := must(b.tape.calibrate())
				if settings := protocol.Settings(must(protocol.Parse(sample))); len(settings) != count {
					t.Errorf("%s: with byte %d of the address, have %d settings", b.Version, at-word, len(settings))
				}
				sample[at] = recorded
				tried++
			}
		}
	}
	if tried == 0 {
		t.Error("no recording has such an address")
	}
}
