"""`spmd-types verify`: comparing what each optimizer receives with the true gradient.

Each rank writes a tape (`recording`). Once they have ended, one process goes back through all the
tapes together (`rewinding`) and draws the conclusions (`judging`). So the script is never held up
by, nor mixed with, communication of ours.
"""
