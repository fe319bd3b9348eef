"""Knowledge of particular libraries, each loaded when it is first needed."""
