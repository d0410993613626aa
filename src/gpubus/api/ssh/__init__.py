"""Makes a running job an ssh target.

The ssh server runs on the user's own machine, as ssh's ProxyCommand, and talks with ssh over its
stdin and stdout. It turns each session into a command in the job, and each forwarded connection
into a stream to one of the job's ports. So a host needs no sshd and opens no port, and a session
has exactly the job's folder, variables, container and rights.
"""
