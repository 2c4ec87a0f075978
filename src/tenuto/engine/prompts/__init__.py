"""The prompt cache: the cells of idle conversations, once they have left their slots.

cache    which conversations are kept, in which pieces, and who may have how much of one
entry    what is recorded of one conversation
copies   those pieces as bytes: in RAM, and when that is full, on disk
folder   the files, and their limits
"""
