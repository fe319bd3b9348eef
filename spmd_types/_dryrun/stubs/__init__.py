"""Stand-ins for the devices, process groups and files that a script asks for."""
