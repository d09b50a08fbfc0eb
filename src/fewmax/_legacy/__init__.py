"""Readers of what earlier releases stored. Each converts it to today's form."""
