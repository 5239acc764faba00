"""The recurrent layers' time loops and their planner. Start at `forward.py`."""
