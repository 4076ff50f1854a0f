// Package jsontext keeps any bytes whole in a string of JSON, which would replace those that aren't UTF-8.
package jsontext

import (
	"net/url"
	"strings"
	"unicode/utf8"
)

// Escape makes text safe to store.
func Escape(text string) string {
	if utf8.ValidString(text) {
		return strings.ReplaceAll(text, "%", "%25")
	}
	return url.PathEscape(text)
}

// Unescape undoes Escape.
func Unescape(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}
