"""Pure vocabulary that every layer shares."""
