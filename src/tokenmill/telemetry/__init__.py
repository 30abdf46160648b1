"""Our metrics and other engines', the access log, spans, explanations, profiles and progress bars."""
