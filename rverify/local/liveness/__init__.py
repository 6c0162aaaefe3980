"""Tell which jobs are alive, from pipes and sockets that the kernel closes however a job dies.

A job's processes hold a named pipe in the state directory (`pipes`), and an abstract Unix socket whose name says what
the job holds (`sockets`). The pipe is quick to test and can wake the job. The socket cannot be deleted, and other
state directories can see it.

A socket is seen only in its own network namespace. Where a job's pipe has been deleted, it is therefore also sought in
the other namespaces that /proc shows (`other_networks`), and by its supervisor's locks (`folder_locks`).

This package touches only those pipes, sockets and locks, and imports only `system`. Start with `check`.
"""
