package supervisor

import "time"

var pulseOrigin = time.Now()

// untilPulse is the time until the next multiple of period. Waking up costs an idle supervisor more than the work does,
// so all that comes round regularly goes by it, and shares one wake-up.
func untilPulse(period time.Duration) time.Duration {
	return period - time.Since(pulseOrigin)%period
}
