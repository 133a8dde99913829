"""`report.html`: one page on one run or several. Only what looks at a live run needs torch."""
