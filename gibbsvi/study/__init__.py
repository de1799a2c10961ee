"""Rate studies: settings -> case -> plan -> tasks -> stored records -> summaries -> report."""
