package status

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// This file writes text, times, sizes and columns for people.

// printable keeps a user's text from moving the cursor, or passing for another line.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// age has two units at most, and is a dash for the zero time.
func age(since, now time.Time) string {
	const minute, hour, day = 60, 3600, 86400
	switch s := int(max(0, now.Sub(since).Seconds())); {
	case since.IsZero():
		return "-"
	case s < minute:
		return fmt.Sprintf("%ds", s)
	case s < hour:
		return fmt.Sprintf("%dm%02ds", s/minute, s%minute)
	case s < day:
		return fmt.Sprintf("%dh%02dm", s/hour, s%hour/minute)
	default:
		return fmt.Sprintf("%dd%02dh", s/day, s%day/hour)
	}
}

func ago(when, now time.Time) string {
	if when.IsZero() {
		return "-"
	}
	return age(when, now) + " ago"
}

func seconds(s float64) string {
	if s == 0 {
		return "-"
	}
	return time.Duration(s * float64(time.Second)).Round(time.Millisecond).String()
}

func size(bytes uint64) string {
	if bytes < 1024 {
		return fmt.Sprint(bytes, " B")
	}
	value, prefixes := float64(bytes)/1024, "KMGTPE"
	for value >= 1024 {
		value, prefixes = value/1024, prefixes[1:]
	}
	return fmt.Sprintf("%.1f %ciB", value, prefixes[0])
}

// some names the first of a list, and counts the rest.
func some(items []string, most int) string {
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// A grid is rows of cells that are printed in columns.
type grid [][]string

func (g *grid) add(cells ...string) {
	for i, cell := range cells {
		cells[i] = printable(cell)
	}
	*g = append(*g, cells)
}

// text puts the cells of the numeric columns to the right. The last cell of a row takes no part in the widths.
func (g grid) text(numeric ...int) string {
	widths := map[int]int{}
	for _, row := range g {
		for i, cell := range row[:len(row)-1] {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	var all strings.Builder
	for _, row := range g {
		line := ""
		for i, cell := range row {
			if slices.Contains(numeric, i) {
				line += fmt.Sprintf("%*s  ", widths[i], cell)
			} else {
				line += fmt.Sprintf("%-*s  ", widths[i], cell)
			}
		}
		all.WriteString(strings.TrimRight(line, " ") + "\n")
	}
	return all.String()
}
