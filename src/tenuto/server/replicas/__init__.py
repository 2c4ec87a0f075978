"""One server in front of several replicas, which Ray Serve places, scales and restarts.

client --HTTP--> front: the guard, the page, the store --Ray--> replica: all other routes
"""
