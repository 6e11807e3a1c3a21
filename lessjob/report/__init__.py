"""report.html: one page that needs no network, drawn from plain numbers and text."""
