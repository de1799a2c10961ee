"""Rate studies: settings -> tasks -> stored records -> summaries and verdicts -> report."""
