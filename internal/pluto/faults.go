package pluto

import (
	"errors"
	"regexp"
	"strconv"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// This file gives what Libreswan says against a config a place and a remedy.

var (
	placePattern = regexp.MustCompile(`(/[^:'"]+): ?(\d+)\b`)
	// Libreswan names a section in double quotes or in single ones.
	quotedName = regexp.MustCompile(`"([^"]+)"|'([^']+)'`)
)

func newFault(kind status.FaultKind, place, message, remedy string) status.Fault {
	fault := status.Fault{Kind: kind, Message: status.Text(strings.Join(strings.Fields(message), " ")), Remedy: status.Text(remedy)}
	if match := placePattern.FindStringSubmatch(place); match != nil {
		fault.File = status.Text(match[1])
		fault.Line, _ = strconv.Atoi(match[2]) // too many digits are no line
	}
	return fault
}

func sectionFault(kind status.FaultKind, text *libreswan.Text, section, message, remedy string) status.Fault {
	fault := newFault(kind, text.Places[section], message, remedy)
	fault.Connection = status.Text(section)
	return fault
}

// faultIn is for words of addconn's, which have a place or the name of a section.
func faultIn(kind status.FaultKind, text *libreswan.Text, words, remedy string) status.Fault {
	if !placePattern.MatchString(words) {
		for _, match := range quotedName.FindAllStringSubmatch(words, -1) {
			if name := match[1] + match[2]; text.Places[name] != "" {
				return sectionFault(kind, text, name, words, remedy)
			}
		}
	}
	return newFault(kind, words, words, remedy)
}

// remedyFor prefers a cause that no editor shows.
func remedyFor(text *libreswan.Text, usual string) string {
	if len(text.Oddities) > 0 {
		return text.Oddities[0]
	}
	return usual
}

func refusalFault(text *libreswan.Text, refusal error) status.Fault {
	words := refusal.Error()
	if _, ran := errors.AsType[*proc.Failure](refusal); ran {
		_, words, _ = strings.Cut(words, ": ") // which leaves out the exit code
	}
	return faultIn(status.FaultStart, text, words, remedyFor(text, "correct that as ipsec.conf(5) describes"))
}

// readingFaults are those of a config that addconn accepts. It goes on after many a typo.
func readingFaults(text *libreswan.Text, warnings string, autos map[string]libreswan.Auto) (faults []status.Fault) {
	for _, complaint := range libreswan.NewComplaints("", warnings) {
		// Libreswan 5.2 ignores half of the settings of a file with Windows line ends.
		if len(text.Oddities) > 0 {
			return []status.Fault{faultIn(status.FaultMisread, text, complaint, text.Oddities[0])}
		}
		faults = append(faults, faultIn(status.FaultIgnored, text, complaint, "correct that, or take the line out"))
	}
	if autos == nil {
		return faults
	}
	for _, mistake := range text.Mistakes(autos) {
		fault := newFault(status.FaultIgnored, mistake.Place, mistake.Message, mistake.Remedy)
		fault.Connection = status.Text(mistake.Section)
		faults = append(faults, fault)
	}
	return faults
}

// Rejection is the fault of a section that Libreswan won't load.
func Rejection(text *libreswan.Text, section, words string) status.Fault {
	remedy := "correct that setting"
	if whack.ReasonForRefusal(words) == whack.Certificate {
		remedy = `correct the nickname, or add the certificate with "ipsec import"`
	}
	return sectionFault(status.FaultConnection, text, section, words, remedy)
}

// secretFault is for an error that ends with its remedy.
func secretFault(skipped error) status.Fault {
	message, remedy := skipped.Error(), "correct the file as ipsec.secrets(5) describes"
	if at := strings.LastIndex(message, ": "); at >= 0 {
		message, remedy = message[:at], message[at+len(": "):]
	}
	return newFault(status.FaultSecret, message, message, remedy)
}
