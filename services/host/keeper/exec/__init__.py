"""Runs the commands and shells that a job's owner adds to a running job.

listener.py        the keeper's part: it takes connections, and starts the exec server
server.py          the exec server, a process of the job's that serves those connections
command.py         one command, with its unconfirmed output and the client that has it
process.py         that command's process, with its pipes or its terminal
surroundings.py    the folder and the variables that a command gets
protocol.py        what the server and its clients say to each other
terminal_modes.py  the modes that a shell takes along from one terminal to the next
"""
