"""Reading the reports of many nodes, judging each node, and showing the verdicts."""
