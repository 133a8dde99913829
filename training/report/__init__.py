"""`report.html`: one self-contained page on one run or several. Only `probes` needs torch."""
