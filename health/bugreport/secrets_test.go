package bugreport

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestSecretsAreFoundHoweverTheyAreWritten(t *testing.T) {
	const text = `"CN=an identity" @b : PSK "it's: a key"
@a @b: PSK 'single'
# @a @old : PSK "retired"
@a @c : PSK
	"on the next line"
@a @d : PSK 0x0123abcd
@a @e : PPKS "its name" 0sAbC+/dE=
@user : XAUTH "never closed
@a @f : PSK "abc"
`
	want := []string{"it's: a key", "single", "retired", "on the next line", "0123abcd", "its name", "AbC+/dE=", "never closed"}
	if diff := cmp.Diff(want, secretsIn(text)); diff != "" {
		t.Error(diff)
	}
}
