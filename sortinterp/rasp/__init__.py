"""RASP programs, their interpreter and their compiler."""
