"""One HTML file that shows a run, and opens offline."""
