"""Running a script under the checker, with or without devices."""
