package pluto

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
)

func TestSkippedSecretsAreNamedAndNeverQuoted(t *testing.T) {
	for said, want := range map[string]string{
		`"/a" line 3: WARNING: ignored unrecognized keyword: PSK"hunter2"`: "/a:3: ",
		`ERROR "/a" line 4: index "hunter2" illegal`:                       "/a:4: ",
		`"/a" line 5: PSK data malformed: a warning to hunter2`:            "/a:5: ",
		`file starts with indentation (continuation notation)`:             "/a: pluto skips the first entry",
		`expected record boundary in key`:                                  "/a, or a file that includes it: ",
		`ERROR: could not open "/b": Permission denied (errno 13)`:         "/b: pluto can't read this file",
		`preshared secrets file "/b" nested too deeply`:                    "/b: pluto can't read this file",
		`"/a" line 3: WARNING: ignored unrecognized keyword: RSA`:          "<nil>",
		`no secrets filename matched "/etc/ipsec.d/*.secrets"`:             "<nil>",
	} {
		reply := whack.Reply("002 forgetting secrets\n002 loading secrets from \"/a\"\n003 " + said + "\n")
		if have := fmt.Sprint(errors.Join(skippedSecrets(reply)...)); !strings.HasPrefix(have, want) || strings.Contains(have, "hunter2") {
			t.Errorf("%s gives %q; want %q", said, have, want)
		}
	}
}
