package whack

// phasesByDescription names the states of a pluto that lists only their descriptions, as it does from 5.4 on.
// It has those that State's methods ask about. Where several states share a description, those methods treat them alike.
var phasesByDescription = map[string]string{
	"waiting for KE to finish": "IKE_SA_INIT_I0",
	"sent IKE_SA_INIT request": "IKE_SA_INIT_I",
	"established IKE SA":       "ESTABLISHED_IKE_SA",
	"established Child SA":     "ESTABLISHED_CHILD_SA",

	"sent CREATE_CHILD_SA request for new IPsec SA":  "NEW_CHILD_I1",
	"sent CREATE_CHILD_SA request to rekey IPsec SA": "REKEY_CHILD_I1",
	"sent CREATE_CHILD_SA request to rekey IKE SA":   "REKEY_IKE_I1",

	"sent Main Mode request":       "MAIN_I1",
	"sent Aggressive Mode request": "AGGR_I1",
	"ISAKMP SA established":        "MAIN_I4",
	"expecting Quick Mode request": "QUICK_R0",
	"sent Quick Mode request":      "QUICK_I1",
	"IPsec SA established":         "QUICK_I2",

	"sent Quick Mode reply, inbound IPsec SA installed, expecting confirmation": "QUICK_R1",
}
