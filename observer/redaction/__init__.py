"""Replaces secrets with `***`. `observer.journal.redaction` applies it to every journal record."""
