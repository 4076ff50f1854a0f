//go:build deploy

package test

import (
	"testing"

	"pluto-supervisor/test/lab"
)

// beforeGuardsByIntent is the last release that let a tunnel leak until it had been up.
var beforeGuardsByIntent = release{commit: "893e457936372ba1ad6a07541d54f30a969f2c83"}

func init() {
	artifacts = append(artifacts, artifact{neededBy: []string{"TestDeployDoctorBeforeAnUpgrade"}, build: beforeGuardsByIntent.build})
}

func TestDeployDoctorBeforeAnUpgrade(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		doctorForetells(t, v, func(g *gateway) {
			g.daemon = g.Start(beforeGuardsByIntent.program(), "run")
			g.await("ready")
		})
	})
}
