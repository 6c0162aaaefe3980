"""The code that talks to a running instance on behalf of a user's command.

It runs in two different interpreters, and a module must keep to its own:

    in the `rverify` command, without Flux's bindings    service.py, job_chain.py, diagnosis.py
    in Flux's Python, without rverify's dependencies     bridge.py, endings.py, history.py, submission.py

Start reading at service.py, which starts bridge.py as a helper process and sends it calls.
"""
