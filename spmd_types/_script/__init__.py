"""Running a user's script, for every command."""
