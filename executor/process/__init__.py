"""Run one attempt in its own process, on any host.

    launcher ──starts──▶ spawner ──forks──▶ supervisor ──forks──▶ worker

The spawner is a small single-threaded server, so a fresh process costs a fork. The worker calls the step's function.
The supervisor relays its output. It ends the worker and all its descendants when the function is done, when the
launcher's process dies, or when the lease has passed to somebody else. A supervisor is reused after a short job,
but a worker never is. For jobs that begin with slow imports, the spawner forks a further spawner that makes them once.
"""
