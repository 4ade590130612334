"""From scores to findings: reasons, triage hints, the HTML page, and metrics against labels."""
