"""The sources of guesses, one in each file. A wrong guess costs time, and changes no text."""
