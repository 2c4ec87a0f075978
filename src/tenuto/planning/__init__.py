"""What a model will take and how fast it will run, before any of its weights are read.

gauge, survey   how fast this machine is, and what it has
headers         a model's header, from wherever the model is
state, speed    the memory and the time that a header implies
forecast        all of that for one model on one machine, divided as a load would divide it
advice          what to change
causes, watch   a load's warning, its NUMA placement, and why a run falls short of its plan
"""
