package supervisor

import (
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack/whacktest"
)

// This file has the histories that a quick batch of random ones would miss.

func mustHold(t *testing.T, h history, versions ...libreswan.Version) {
	t.Helper()
	for _, version := range versions {
		if failure := play(t, version, h); failure != "" {
			t.Fatalf("on %s:\n%v\n%s", version, h, failure)
		}
	}
}

// Random histories seldom have a request follow a listen before the next poll.
func TestATrapThatPlutoForgetsGoesWithItsConnection(t *testing.T) {
	for _, variant := range []int{autoStart, autoRoute} {
		for _, last := range []verb{remove, replace} {
			mustHold(t, history{sections: []section{{site, variant}}, moves: []move{
				{verb: route, role: site, pause: settleTime},
				{verb: toggleAddr, role: site},
				{verb: listen, role: site},
				{verb: last, role: site},
			}}, "5.2")
		}
	}
}

// The intent explains such a trap for a while, which must not make us forget that pluto doesn't know of it.
func TestATrapThatPlutoForgetsGoesWithItsSubnet(t *testing.T) {
	for _, build := range whacktest.Builds() {
		mustHold(t, history{sections: []section{{inner, autoRoute}}, moves: []move{
			{verb: toggleAddr, role: inner, pause: 200 * time.Millisecond},
			{verb: listen, role: inner, pause: settleTime},
			{verb: replace, role: inner, variant: secondSubnet, pause: settleTime},
		}}, build.Version)
	}
}

// Only if the tunnel has come in the very second of the down does nothing else show that it is the newer of the two.
func TestUnroutingAGroupLeavesItsTunnelsTheirBridges(t *testing.T) {
	mustHold(t, history{sections: []section{{role: group}}, moves: []move{
		{verb: takeDown, role: group, pause: 200 * time.Millisecond},
		{verb: dial, role: group, pause: settleTime},
		{verb: unroute, role: group, pause: settleTime},
		{verb: crash, pause: settleTime},
	}}, "4.10")
}

// The kernel has refused each poll until pluto installs the shunt.
func TestAShuntFromBeforeTheFirstPollIsPlutos(t *testing.T) {
	const fourErrors, toItsPeer = 10, 0
	mustHold(t, history{sections: []section{{role: group}}, moves: []move{
		{verb: togglePeer, role: group},
		{verb: netlinkFails, variant: fourErrors, pause: 200 * time.Millisecond},
		{verb: send, role: group, variant: toItsPeer, pause: time.Second},
		{verb: crash, pause: settleTime},
	}}, "5.2")
}

// A slow pluto gets the initiates of one plan in several turns, and clients go in between.
func TestADownBetweenTwoTurnsOfInitiatesStands(t *testing.T) {
	for pause := time.Duration(0); pause < 5*time.Second; pause += 200 * time.Millisecond {
		mustHold(t, history{
			sections: []section{{site, autoStart}, {inner, autoStart}, {second, autoStart}}, traffic: true, requestTime: 300 * time.Millisecond,
			moves: []move{{verb: crash, pause: pause}, {verb: takeDown, role: second}},
		}, "5.2")
	}
}

// One of these steps is between the directions of the narrowed bridge, and others are amid pluto's installing of the narrowed tunnel.
func TestTheSupervisorMayDieAtAnyStepOfANarrowing(t *testing.T) {
	for step := range stepsOfAReload {
		mustHold(t, history{sections: []section{{site, autoStart}}, traffic: true, moves: []move{
			{verb: reloadAmid, role: site, variant: thirdSubnet + autoStart, mishap: die, step: step, pause: settleTime},
		}}, "4.10", "5.2")
	}
}

func TestATrapThatNoPollHasSeenGoesWithItsAddressAndSubnet(t *testing.T) {
	for step := range 12 {
		mustHold(t, history{sections: []section{{second, secondSubnet + autoStart}}, traffic: true, moves: []move{
			{verb: takeDown, role: second, pause: 200 * time.Millisecond},
			{verb: toggleAddr, role: second, pause: settleTime},
			{verb: route, role: second},
			{verb: die, variant: step, pause: settleTime},
			{verb: reloadEdit, role: second, variant: autoAdd, pause: settleTime},
		}}, "4.10", "5.3.2")
	}
}

// The standby has the old subnets, and can't take the tunnel over.
func TestATunnelIsNarrowedBesideItsStandby(t *testing.T) {
	for _, how := range []verb{edit, reloadEdit} {
		mustHold(t, history{sections: []section{{site, autoStart}, {standby, autoAdd}}, traffic: true, moves: []move{
			{verb: how, role: site, variant: thirdSubnet + autoStart, pause: settleTime},
		}}, "4.10", "5.2")
	}
}

func TestAStandbyIsRoutedOnceItsPrimaryHasGone(t *testing.T) {
	for _, standbyWins := range []bool{true, false} {
		mustHold(t, history{sections: []section{{site, autoRoute}, {standby, autoRoute}}, standbyWins: standbyWins}, "4.10", "5.2")
	}
}

func TestAStandbyThatComesAndGoesLeavesItsPrimaryClosed(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoStart}, {standby, autoAdd}}, moves: []move{
		{verb: takeDown, role: site, pause: settleTime},
		{verb: dial, role: standby, pause: settleTime},
		{verb: restartPeer, role: standby, pause: settleTime},
	}}, "4.10", "5.2")
}

// No poll has seen the tunnel up, and without its address it is not negotiated again.
func TestRemovingASectionWhoseTunnelWasOnlySeenBridgedLeavesItClosed(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoAdd}}, traffic: true, moves: []move{
		{verb: initiate, role: site, pause: 45 * time.Millisecond},
		{verb: toggleAddr, role: site},
		{verb: die, pause: 2 * settleTime},
		{verb: reloadEdit, role: site, variant: leftOut, pause: settleTime},
	}}, "4.10", "5.2")
}

// The client's route ends with the boot, and auto= doesn't.
func TestAnEditOfAutoUnderAClientsRouteLastsOverAReboot(t *testing.T) {
	const plutoCannotStart = 1
	mustHold(t, history{sections: []section{{six, autoAdd}}, moves: []move{
		{verb: route, role: six, pause: settleTime},
		{verb: reloadEdit, role: six, variant: autoRoute, pause: settleTime},
		{verb: reboot, variant: plutoCannotStart},
	}}, "5.2")
}

// Pluto removes the outbound policy first. The inbound ones would let plain packets past the site's guards.
func TestPlutoMayDieAtAnyStepOfRemovingAPassthrough(t *testing.T) {
	for step := range 8 {
		for _, fault := range []verb{crash, die} {
			mustHold(t, history{sections: []section{{site, autoRoute}, {role: hole}}, moves: []move{
				{verb: toggleAddr, role: hole, pause: settleTime}, // so that the next pluto doesn't replace them
				{verb: fault, variant: step},
				{verb: remove, role: hole, pause: settleTime},
			}}, "4.10", "5.2")
		}
	}
}

func TestAFlushMayComeAtAnyStepOfABridging(t *testing.T) {
	const amidRecovery = 5
	for step := range 24 {
		mustHold(t, history{sections: []section{{role: template}}, moves: []move{
			{verb: initiate, role: template, pause: 2 * settleTime},
			{verb: flushAmid, variant: amidRecovery, step: step},
		}}, "4.10")
	}
}

func TestARestartNeverOpensThePastSubnetOfAPassthroughThatWasOnlyLoaded(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoRoute}, {role: hole}}, moves: []move{
		{verb: addAgain, role: hole, pause: settleTime},
		{verb: edit, role: hole, variant: secondSubnet},
	}}, "4.10", "5.2")
}

// The site's peer is away, so its narrowed bridge stays while the standby comes up on its old subnets.
func TestANarrowedBridgeIsNotTakenForThatOfTheNextTunnelOnItsOldSubnets(t *testing.T) {
	mustHold(t, history{sections: []section{{site, secondSubnet + autoStart}, {standby, secondSubnet + autoAdd}}, traffic: true, moves: []move{
		{verb: togglePeer, role: site},
		{verb: reloadEdit, role: site, variant: autoStart, pause: time.Second},
		{verb: initiate, role: standby, pause: time.Second},
		{verb: crash, pause: settleTime},
	}}, "4.10", "5.2")
}

func TestTheGuardsThatAFenceHasLostAreNoSignOfAnother(t *testing.T) {
	const ofClientAndThenDeleted = 0
	mustHold(t, history{moves: []move{
		{verb: demote, role: site, variant: ofClientAndThenDeleted},
		{verb: declare, role: site},
		{verb: route, role: site},
		{verb: deleteTrap, role: site},
	}}, "4.10", "5.2")
}

func TestAStandbyIsNotInitiatedForAPrimaryThatWasDeleted(t *testing.T) {
	for step := range 18 {
		mustHold(t, history{sections: []section{{site, autoStart}, {standby, autoAdd}}, traffic: true, moves: []move{
			{verb: die, variant: step},
			{verb: remove, role: site, pause: 2 * settleTime},
		}}, "5.2")
	}
}

// Both are only loaded. The site's tunnel is owed since the crash, and the standby has taken its place until that is deleted.
func TestDeletingAStandbyLeavesClosedWhatItsPrimaryHadUp(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoAdd}, {standby, autoAdd}}, traffic: true, moves: []move{
		{verb: dial, role: site, pause: 2 * settleTime},
		{verb: crashAndDial, role: standby, pause: settleTime},
		{verb: remove, role: standby},
	}}, "4.10", "5.2")
}

func TestWhatWasClosedForAnOwedTunnelOpensWhenThatIsGivenUp(t *testing.T) {
	mustHold(t, history{sections: []section{{second, autoStart}}, traffic: true, moves: []move{
		{verb: reloadEdit, role: second, variant: autoRoute},
		{verb: takeDown, role: second, pause: 10 * time.Millisecond},
		{verb: replace, role: second, pause: 4 * time.Second},
	}}, "4.6")
}

// Without its address, pluto can't tell which end of the new definition is ours.
func TestAConnectionThatIsAddedAgainWithoutItsAddressKeepsItsInboundGuardsAndTheirGaps(t *testing.T) {
	const whileFrozen = 0
	for _, version := range []libreswan.Version{"5.2", "5.4"} {
		for variant := range 3 {
			mustHold(t, history{sections: []section{{site, autoStart}, {role: hole}}, traffic: true, moves: []move{
				{verb: toggleAddr, role: site},
				{verb: flushAmid, variant: whileFrozen},
				{verb: addAgain, role: site, variant: variant, pause: settleTime},
				{verb: flushAmid, variant: whileFrozen},
			}}, version)
		}
	}
}

// The next pluto gives the new SA the old one's reqid, and the peer has yet to hear of it.
func TestTrafficStaysOnTheOldSAUntilThePeerHasTheNew(t *testing.T) {
	for _, traffic := range []bool{true, false} {
		mustHold(t, history{sections: []section{{site, autoStart}}, traffic: traffic, moves: []move{{verb: crashAndDial, role: site}}}, "4.10", "5.2")
	}
}

// The site's guards outlast what is known of its traffic. Pluto lacks its address, so only the gaps let the passthrough's packets by.
func TestAPassthroughKeepsItsGapsWithinTheGuardsOfARemovedConnection(t *testing.T) {
	const whilePlutoCannotStart = 1
	mustHold(t, history{sections: []section{{site, autoStart}, {role: hole}}, traffic: true, moves: []move{
		{verb: addAgain, role: site, pause: settleTime},
		{verb: toggleAddr, role: site, pause: settleTime},
		{verb: route, role: site, pause: settleTime},
		{verb: flushAmid, variant: whilePlutoCannotStart},
		{verb: edit, role: site, variant: leftOut},
	}}, "4.10", "5.2")
}

func TestAnEditThatThePeerNeverAnswersIsTakenBackOnItsBridge(t *testing.T) {
	const peerAway, thenACrash = 0, 0
	for _, noNamespaces := range []bool{false, true} {
		mustHold(t, history{sections: []section{{site, autoStart}, {inner, autoStart}}, traffic: true, noNamespaces: noNamespaces, moves: []move{
			{verb: reloadOrRevert, role: site, variant: peerAway, step: thenACrash, pause: settleTime},
			{verb: crash, pause: settleTime},
		}}, "4.10", "5.2")
	}
}

const aMoment = 10 * time.Millisecond

func TestAGuardIsNoSignOfATunnelToBringBack(t *testing.T) {
	mustHold(t, history{sections: []section{{standby, autoAdd}, {site, autoStart}}, traffic: true, standbyWins: true, moves: []move{
		{verb: die, role: standby, variant: 7, pause: aMoment},
		{verb: declare, role: site, variant: 13, pause: 4 * time.Second},
	}}, "5.4")
}

func TestALossThatWasRepairedFencesNoLaterConnection(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoStart}}, moves: []move{
		{verb: demote, role: site, variant: 15, pause: 4 * time.Second},
		{verb: toggleAddr, role: site, pause: 200 * time.Millisecond},
		{verb: addAgain, role: site, variant: autoAdd, pause: aMoment},
		{verb: initiate, role: site, pause: 4 * time.Second},
	}}, "4.10")
}

func TestASectionThatAClientHasAddedIsClosedAfterAReboot(t *testing.T) {
	mustHold(t, history{sections: []section{{second, secondSubnet}}, traffic: true, moves: []move{
		{verb: reloadEdit, role: second, variant: 6, pause: 4 * time.Second},
		{verb: addAgain, role: second, variant: 8, pause: aMoment},
		{verb: toggleAddr, role: second, pause: 4 * time.Second},
		{verb: reloadAmid, role: second, variant: 16, mishap: die, step: 17},
		{verb: reboot, role: second, variant: 1, pause: aMoment},
	}}, "4.10")
}

func TestAStandbysTrapDoesNotMakeABridgeTheStandbys(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoStart}}, traffic: true, standbyWins: true, moves: []move{
		{verb: reloadAmid, role: standby, variant: 13, mishap: hang, step: 49, pause: 4 * time.Second},
		{verb: dial, role: standby, pause: 4 * time.Second},
		{verb: cannotStart, role: standby, variant: 8, pause: 4 * time.Second},
	}}, "4.6")
}

func TestTheTrapThatADownLeavesIsOursAfterACrash(t *testing.T) {
	mustHold(t, history{moves: []move{
		{verb: crash, variant: 16},
		{verb: declare, role: site, variant: 12, pause: aMoment},
		{verb: toggleAddr, role: site},
		{verb: toggleAddr, role: site, pause: 45 * time.Millisecond},
		{verb: unroute, role: site, pause: aMoment},
		{verb: dial, role: site},
		{verb: takeDown, role: site},
	}}, "4.10")
}

// The flush comes at each step of the recovery in turn, and its event is lost.
func TestAnUnheardFlushIsNotTakenForAClientsDelete(t *testing.T) {
	for step := range 30 {
		mustHold(t, history{sections: []section{{inner, autoStart}}, traffic: true, moves: []move{
			{verb: togglePeer, role: second},
			{verb: demote, role: second, variant: 4, pause: 25 * time.Second},
			{verb: flushAmid, role: second, variant: 17, step: step, pause: settleTime},
		}}, "4.15")
	}
}

func TestARejectedEditBringsBackNoSectionThatAClientHasDeleted(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoStart}}, noNamespaces: true, moves: []move{
		{verb: remove, role: site},
		{verb: reloadFaulty, role: site, pause: settleTime},
	}}, "4.10", "5.2")
}

func TestAResumedTunnelStaysClosedUntilItIsBack(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoAdd}}, traffic: true, moves: []move{
		{verb: initiate, role: site, pause: settleTime},
		{verb: suspend, role: site, pause: settleTime},
	}}, "4.10", "5.2")
}

// The peer goes back to the old SAs of the connection that has ended. Negotiating again for that would cut off the site.
func TestAPeerIgnoresNoTunnelThatHasEnded(t *testing.T) {
	for _, pause := range []time.Duration{100 * time.Millisecond, 200 * time.Millisecond, 500 * time.Millisecond} {
		mustHold(t, history{sections: []section{{inner, secondSubnet + autoStart}, {site, secondSubnet + autoAdd}}, traffic: true, moves: []move{
			{verb: dial, role: site, pause: settleTime},
			{verb: crash, pause: pause},
			{verb: replace, role: inner, variant: secondSubnet + autoAdd},
		}}, "4.10", "5.2")
	}
}

// No poll comes between the initiate, the address and the listen for the other connection.
func TestAListenForOneAddStartsWhatElseHasWaitedForTheAddress(t *testing.T) {
	mustHold(t, history{sections: []section{{site, autoAdd}}, moves: []move{
		{verb: toggleAddr, role: site, pause: settleTime},
		{verb: reboot, pause: settleTime},
		{verb: initiate, role: site},
		{verb: toggleAddr, role: site, pause: 10 * time.Millisecond},
		{verb: declare, role: hole},
	}}, "4.10", "5.2")
}

// One of these steps is between the replay of a client's group and the listen that fills it.
func TestAReplayThatIsCutShortStillFillsItsGroups(t *testing.T) {
	for step := range 30 {
		mustHold(t, history{moves: []move{
			{verb: replace, role: group, pause: settleTime},
			{verb: reloadAmid, role: site, variant: autoAdd, mishap: socketFails, step: step},
			{verb: restart, pause: settleTime},
			{verb: route, role: group, pause: settleTime},
		}}, "4.10")
	}
}
