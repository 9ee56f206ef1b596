"""Reading the history: SQL sessions, runs, explanations and exports."""
