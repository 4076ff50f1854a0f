package whack

import "testing"

func TestAFailureAlwaysHasAReason(t *testing.T) {
	for reply, want := range map[Reply]string{
		"002 loading\n036 no such cipher\n":       "no such cipher",
		"002 loading\n002 no such cipher\n036 \n": "no such cipher",
		"036 \n": NoReason,
	} {
		if err := reply.Err(); err == nil || err.Error() != want {
			t.Errorf("%q gives %v", reply, err)
		}
	}
}
