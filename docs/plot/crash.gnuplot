# Draws crash.svg from what BenchmarkGuestOneTunnel recorded. Each row is 50 ms of both directions.
set terminal svg size 900,300 font "sans-serif,13" background "white"
set output "crash.svg"
set datafile separator ","
# A step in which the sender stalled says nothing, and leaves no gap.
set datafile missing NaN
set multiplot layout 1,2
set xlabel "seconds since kill -9 of pluto"
set ylabel "datagrams, % of those sent"
set autoscale xfix
set yrange [0:125]
set ytics 0,25,100 nomirror
set xtics nomirror
set border 3
set key top center horizontal samplen 1
set style fill solid noborder
do for [name in "stock supervised"] {
	set title (name eq "stock" ? "stock systemd unit" : "pluto-supervisor")
	file = "crash-" . name . ".csv"
	plot file skip 1 using 1:($2 > 0 ? 100 * $3 / $2 : NaN) with fillsteps linecolor "#3572b0" title "delivered", \
		file skip 1 using 1:($2 > 0 ? 100 * $4 / $2 : NaN) with fillsteps linecolor "#e0701a" title "in the clear"
}
unset multiplot
