"""The steps of one round, which every driver shares. A driver adds scheduling and transport.

::

    broadcast = server.broadcast(round)                      # server.py
    client = Client.start(algorithm, broadcast, y, ...)      # client.py
    for each batch: client.step(gradient)                    # gradient.py
    update = client.finish(buffers)
    if is_finite(update.values()):                           # aggregate.py
        combiner.add(update, weight)                         # combiner.py
    server = server.step(combiner.result(...), round) or server
"""
