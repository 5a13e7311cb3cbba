"""The report: one HTML file on a version that opens offline."""
