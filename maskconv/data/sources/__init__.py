"""Where labelled images come from. Each source lists them, and reads one when it is asked for."""
